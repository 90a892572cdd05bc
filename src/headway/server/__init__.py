"""`headway serve`.

A request passes the `guard`, and reaches `app` or `openai`. Their routes ask a `served` model,
whose work is all done by the one `worker` thread, in batches that requests share.
"""
