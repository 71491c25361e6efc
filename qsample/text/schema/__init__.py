"""Turn a JSON schema into a grammar that admits every spelling of each valid document, and no invalid one.

llguidance's own translation fixes the order of keys, and refuses most escapes and many spellings of a number.
"""
