"""The judge: checks a kernel and times it, in a sandbox. It imports nothing of the search.

    client ──► judge/ ═══════ ipc/ ═══════► worker/ ──► the candidate
    no torch   trusted: owns  JSON, and     untrusted: runs in sandbox/,
               the inputs,    one block of  and sees one input at a time
               the answers    memory
               and the verdict
                  ▲
               a Task, from tasks/ (built in) or formats/ (the user's)

`judge/` and `worker/` do not import each other, except that `judge/server.py` hands the worker's entry
point to the fork server. `ipc/` and `sandbox/` import neither.

`docs/evaluator.md` gives the protocol and the threat model.
"""
