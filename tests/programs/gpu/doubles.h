/* What the doubles of libcuda and NCCL share. */
#include <time.h>

#define API __attribute__((noipa)) int

struct work {
	long enqueued_ns, length_ns;
	/* A collective: given when this rank's GPU reaches it, returns when the last one's does. */
	long (*meet)(void *communicator, long arrival_ns);
	void *communicator;
};

void double_enqueue(struct work work);

static inline long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}
