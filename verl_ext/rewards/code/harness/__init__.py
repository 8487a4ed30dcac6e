"""What runs inside the sandbox for a test that is written in Python: the test in one process, the program in another.

These modules are sent as text, perhaps to a service with an older Python. So they import only each other and the
standard library, and use no syntax that is newer than Python 3.8.
"""
