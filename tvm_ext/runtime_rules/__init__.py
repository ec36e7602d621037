"""What a runtime decides, written once for Python and for the C library.

Python runs these modules as they are, and `export/translating.py` turns them into C++, so they keep
to the plain Python that it describes. The `basic_` modules are not translated: they touch memory
and the system, which `export/native/` does in its own way.
"""
