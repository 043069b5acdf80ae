"""Where candidates run.

fork server ──► supervisor ──► worker
(warm imports)  (limits)       (namespaces, a private root, Landlock, seccomp)
"""
