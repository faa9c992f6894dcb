/* Two processes pass a byte back and forth. It answers each line, a number of seconds, with the nanoseconds a turn took. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

int main(void)
{
	int there[2], back[2];
	char byte = 0;

	if (pipe(there) || pipe(back))
		return 1;
	if (!fork()) {
		close(there[1]);
		while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1)
			continue;
		return 0;
	}
	setlinebuf(stdout);
	puts("ready");
	for (double seconds; scanf("%lf", &seconds) == 1;) {
		long turns = 0;

		for (double end_s = now_s() + seconds; now_s() < end_s; turns++)
			if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
				return 1;
		printf("%g\n", seconds * 1e9 / turns);
	}
}
