/* Where an MPI function has its arguments. They count from 1, and 0 means that it has no such argument. */
#pragma once

enum mpi_shape {
	SHAPE_COUNT,      /* one count */
	SHAPE_SINGLE,     /* one element */
	SHAPE_OWN,        /* an array of counts, of which this rank's */
	SHAPE_SUM,        /* an array of counts, one for each peer */
	SHAPE_LOCAL_SUM,  /* the same, for each rank of the local group */
	SHAPE_TYPED_SUM,  /* an array of counts and one of types */
	SHAPE_NEIGHBOURS, /* an array of counts, one for each neighbour that this rank sends to */
	SHAPE_TYPED_NEIGHBOURS, /* the same, and an array of types */
};

/*
 * When a collective's send arguments are ignored, so that its receive arguments tell the size.
 * A function with no `receive_type` then counts 0 bytes.
 */
enum mpi_receives {
	RECEIVES_NEVER,
	RECEIVES_IN_PLACE,
	RECEIVES_GATHER,  /* in place, or as the root of an intercommunicator */
	RECEIVES_SCATTER, /* off the root */
};

enum mpi_action {
	ACTION_TRANSFER,
	ACTION_FREE,  /* frees a communicator or a window */
	ACTION_START, /* starts the `count` persistent requests, or the one, at `requests` */
	ACTION_WORLD, /* MPI_COMM_WORLD is ready at its entry or at its return */
	ACTION_NAME,  /* names a communicator */
};

struct mpi_settings {
	u8 last; /* the highest argument that is read */
	u8 action;
	u8 large; /* counts have 64 bits */
	u8 count;
	u8 type;
	u8 shape;
	u8 parts;
	u8 receives;
	u8 receive_count;
	u8 receive_type;
	u8 receive_shape;
	u8 comm;
	u8 root;
	u8 target; /* a rank in the window */
	u8 window;
	u8 inbound; /* the data comes from the target */
	u8 destination;
	u8 tag;
	u8 source;
	u8 source_tag;
	u8 persistent; /* it makes a persistent request, whose place is this many arguments after `comm` */
	u8 nonblocking; /* the same, for a request that it starts */
	u8 requests;
};
