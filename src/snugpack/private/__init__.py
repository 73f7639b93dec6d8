"""The only place that uses private names of other libraries. None of these has a public equal.

``tests/test_private.py`` lists the names, and says which of them an upgrade has removed.
"""
