/* A call that opens an OpenMP region. Arguments count from 1. */
#pragma once

struct parallel_settings {
	u8 last; /* the highest argument that is read */
	u8 body;
};
