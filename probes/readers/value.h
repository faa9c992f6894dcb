/* The value that a user's probe file asks to log. */
#pragma once

/* Its settings are this word of the point's, so that the function's own reader keeps the words before it. */
#define VALUE_SETTINGS_WORD 7

enum value_source {
	VALUE_ARGUMENT,
	VALUE_POINTEE,
	VALUE_STRLEN,
	VALUE_PID,
	VALUE_RESULT,
};

struct value_settings {
	u8 source;
	u8 argument; /* counted from 1 */
	u8 bytes;
	u8 is_signed;
	u8 steady;         /* the call does not change the memory that is read */
	u8 next;           /* the function's own reader, or 0 */
	u8 next_at_return; /* which also runs at return */
};
