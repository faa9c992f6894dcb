/* A call whose bytes are a product of its arguments. They count from 1, and 0 means that it has no such argument. */
#pragma once

/* The first five have the values of cudaMemcpyKind, plus one. */
enum direction {
	DIRECTION_NONE,
	DIRECTION_HTOH,
	DIRECTION_HTOD,
	DIRECTION_DTOH,
	DIRECTION_DTOD,
	DIRECTION_UNIFIED,
};

struct size_settings {
	u64 type_bytes; /* four bits for each value of `type` */
	u32 unit;       /* bytes in an element; 0 for unknown */
	u8 last;        /* the highest argument that is read */
	u8 record;      /* points to a structure, and the numbers below count its 8-byte words instead */
	u8 words;       /* the highest of those */
	u8 shift;       /* this many arguments come before those that are counted */
	u8 by_reference;
	u8 narrow; /* the factors have 32 bits */
	u8 count;
	u8 sizes; /* points to `count` sizes in bytes, which are added up */
	u8 rows;
	u8 layers;
	u8 type;
	u8 source_array; /* where this or the next is set, the factors are not bytes */
	u8 destination_array;
	u8 direction;
	u8 kind;          /* a cudaMemcpyKind */
	u8 source_memory; /* a CUmemorytype */
	u8 destination_memory;
	u8 peer; /* an OpenSHMEM PE */
	u8 inbound;
	u8 communicator; /* of a GPU collective */
	u8 yields;       /* where the call stores a new one */
};
