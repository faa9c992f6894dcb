"""Reads the stacks of a live process, without BPF and without disturbing it.

A *look* is one unwinding of one thread's stack. To take some, open a `ProcessImage` and pass its threads to
`unwinding.take_looks`. That copies each thread's registers and stack (`snapshots`), unwinds the copies in a confined
child (`unwinding`), and finds the library call and the user's frames in each stack (`look`).
"""
