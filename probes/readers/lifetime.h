/* A call that starts or ends the process's use of OpenSHMEM. */
#pragma once

struct lifetime_settings {
	u8 last; /* the highest argument that is read */
	u8 ends;
};
