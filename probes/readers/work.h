/* A call that starts an operation on tensors and returns a Work, or that waits for a Work. Arguments count from 1. */
#pragma once

enum tensors_are {
	TENSORS_LIST,      /* the argument is the address of an array, and the next one is its length */
	TENSORS_REFERENCE, /* the argument is the address of those two */
	TENSORS_ONE,
};

struct work_settings {
	u8 last; /* the highest argument that is read */
	u8 group;
	u8 tensors;
	u8 tensors_are;
	u8 destination;
	u8 source;
	u8 any_source;
	u8 tag;
	u8 yields; /* where it stores its Work */
	u8 awaits; /* the Work that it waits for */
	u8 awaits_latest; /* it waits for the collective that the process started last */
};
