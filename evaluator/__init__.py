"""The judge: checks a kernel and times it, in a sandbox. It imports nothing of the search.

    client ──► server ──► judge ──► entrant ══ sandbox ══► worker ──► the candidate
    (no torch)            (owns inputs, answers, verdict)  (sees one input at a time)

`docs/evaluator.md` gives the protocol and the threat model.
"""
