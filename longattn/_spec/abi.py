"""The number that a library and the code that calls it must share."""

#: Raised whenever a kernel's arguments or the thread shim's entry points change.
ABI = 1
