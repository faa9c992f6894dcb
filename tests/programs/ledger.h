/* A program states beside each call what a tracer should record of it. That goes to the file ledger.PID. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define UNKNOWN (-1)

static inline void note(const char *kind, const char *name, long long number)
{
	static FILE *ledger;

	if (!ledger) {
		char path[32];

		sprintf(path, "ledger.%d", getpid());
		if (!(ledger = fopen(path, "w")))
			abort();
		setlinebuf(ledger);
	}
	fprintf(ledger, "%s %s %lld\n", kind, name, number);
}

static inline void note_peer(const char *kind, int rank, long long bytes)
{
	char name[16];

	sprintf(name, "%d", rank);
	note(kind, name, bytes);
}

/* A call that carries no payload, and one that carries so many bytes. */
#define CALL(function, ...) (note("call", #function, 0), function(__VA_ARGS__))
#define MOVE(bytes, function, ...) (note("move", #function, bytes), function(__VA_ARGS__))

/* The same, with the world rank on the other side. */
#define TO(rank, bytes, function, ...) \
	(note_peer("to", rank, bytes), note("move", #function, bytes), function(__VA_ARGS__))
#define FROM(rank, bytes, function, ...) \
	(note_peer("from", rank, bytes), note("move", #function, bytes), function(__VA_ARGS__))
