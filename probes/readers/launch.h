/* A call that launches a GPU kernel, or yields a handle to one. Arguments count from 1, and 0 means none. */
#pragma once

struct launch_settings {
	u8 last; /* the highest argument that is read */
	u8 kernel;   /* a handle, or a host stub */
	u8 indirect; /* `kernel` points to it */
	u8 from_stub; /* the caller is the kernel's host stub */
	u8 of_driver; /* the handles are the driver's own, so they lead to their kernels' names */
	u8 name;
	u8 yields; /* where it stores a handle to that kernel, or to the one of that name */
};
