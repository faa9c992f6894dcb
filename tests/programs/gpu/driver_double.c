/*
 * A test double for libcuda with one stream. A kernel takes as many microseconds as its grid is wide, and only a sync
 * blocks. Its handles are objects, laid out otherwise than the real driver's.
 */
#include "doubles.h"

#include <stdlib.h>
#include <string.h>

enum kind { FUNCTION = 7, KERNEL = 9 };

struct handle {
	const char *module;
	int kind;
	const char *other;
	const char *name;
};

static struct work queue[4096];
static unsigned queued, finished;
static long idle_at_ns;

void double_enqueue(struct work work)
{
	work.enqueued_ns = now_ns();
	queue[queued++ % 4096] = work;
}

static int yield(struct handle **handle, enum kind kind, const char *name)
{
	*handle = malloc(sizeof(**handle));
	/* With DOUBLE_MISLEADS, the getters read the wrong field. */
	**handle = (struct handle){"module", kind, "other", getenv("DOUBLE_MISLEADS") ?: strdup(name)};
	return 0;
}

static __attribute__((noipa)) int is_ready(void) { return 1; }

static int get_name(const char **name, struct handle *handle, enum kind kind)
{
	if (!name || !handle || !is_ready() || handle->kind != kind)
		return 400;
	*name = handle->name;
	return 0;
}

API cuInit(unsigned flags) { return 0; }
API cuModuleGetFunction(struct handle **function, void *module, const char *name) { return yield(function, FUNCTION, name); }
API cuLibraryGetKernel(struct handle **kernel, void *library, const char *name) { return yield(kernel, KERNEL, name); }
API cuFuncGetName(const char **name, struct handle *function) { return get_name(name, function, FUNCTION); }
API cuKernelGetName(const char **name, struct handle *kernel) { return get_name(name, kernel, KERNEL); }

API cuLaunchKernel(void *function, unsigned microseconds)
{
	double_enqueue((struct work){.length_ns = microseconds * 1000L});
	return 0;
}

API cuEventSynchronize(void *event) { return 0; }

API cuStreamSynchronize(void *stream)
{
	for (; finished != queued; finished++) {
		struct work *work = &queue[finished % 4096];

		idle_at_ns = (idle_at_ns > work->enqueued_ns ? idle_at_ns : work->enqueued_ns) + work->length_ns;
		if (work->meet)
			idle_at_ns = work->meet(work->communicator, idle_at_ns);
	}
	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){idle_at_ns / 1000000000, idle_at_ns % 1000000000}, NULL);
	return 0;
}
