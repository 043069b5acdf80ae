"""Where candidates run.

fork server ──► keeper ──► worker
(warm imports)  (limits)   (namespaces, a private root, Landlock, seccomp)
"""
