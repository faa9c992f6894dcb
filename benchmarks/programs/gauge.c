/*
 * Measures how fast the machine is from moment to moment. On each CPU that it may use, it times the same 20 µs of
 * arithmetic every 4 ms. A host's other guests can slow that by half, for seconds at a time.
 * It answers "FROM TO TOGETHER", in seconds of CLOCK_MONOTONIC, with the mean speed in that stretch. With TOGETHER, each
 * moment has the speed of its slowest CPU, as in a job whose ranks wait for one another.
 */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

#define PERIOD_NS 4000000
#define MOMENTS (1 << 18) /* the last 17 minutes */
#define MOST_CPUS 8
#define POINTS 256

struct cpu {
	int number;
	double points[POINTS][3];
	volatile double result;
	struct {
		long moment, took_ns;
	} readings[MOMENTS];
};

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void add_forces(struct cpu *cpu, int points)
{
	double fx = 0, fy = 0, fz = 0;

	for (int i = 0; i < points; i++)
		for (int j = 0; j < POINTS; j++) {
			const double *a = cpu->points[i], *b = cpu->points[j];
			double x = a[0] - b[0], y = a[1] - b[1], z = a[2] - b[2];
			double near = 1 / (x * x + y * y + z * z + 1), cube = near * near * near;
			double force = cube * (cube - 0.5) * near;

			fx += x * force, fy += y * force, fz += z * force;
		}
	cpu->result = fx + fy + fz;
}

static void *watch(void *argument)
{
	struct cpu *cpu = argument;
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(cpu->number, &only);
	sched_setaffinity(0, sizeof(only), &only);
	/* All CPUs then stop for it at the same moment, and nothing that is being measured can preempt it. */
	sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
	for (int i = 0; i < POINTS * 3; i++)
		cpu->points[i / 3][i % 3] = i % 17 / 17.0;
	for (;;) {
		long moment = now_ns() / PERIOD_NS + 1, due_ns = moment * PERIOD_NS;

		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due_ns / 1000000000, due_ns % 1000000000}, NULL);
		add_forces(cpu, 4); /* so that what ran before leaves no trace in the caches */
		long began_ns = now_ns();

		add_forces(cpu, 32);
		cpu->readings[moment % MOMENTS].took_ns = now_ns() - began_ns;
		__atomic_store_n(&cpu->readings[moment % MOMENTS].moment, moment, __ATOMIC_RELEASE);
	}
}

int main(void)
{
	static struct cpu cpus[MOST_CPUS];
	int count = 0, together;
	cpu_set_t allowed;
	pthread_t thread;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int number = 0; number < CPU_SETSIZE && count < MOST_CPUS; number++)
		if (CPU_ISSET(number, &allowed)) {
			cpus[count].number = number;
			if (pthread_create(&thread, NULL, watch, &cpus[count++]))
				return 1;
		}
	setlinebuf(stdout);
	puts("ready");
	for (double from_s, to_s; scanf("%lf %lf %d", &from_s, &to_s, &together) == 3;) {
		double sum = 0;
		long moments = 0;

		for (long moment = from_s * 1e9 / PERIOD_NS; moment <= to_s * 1e9 / PERIOD_NS; moment++) {
			double slowest = INFINITY, mean = 0;
			int read = 0;

			for (struct cpu *cpu = cpus; cpu < cpus + count; cpu++)
				if (__atomic_load_n(&cpu->readings[moment % MOMENTS].moment, __ATOMIC_ACQUIRE) == moment) {
					double speed = 1e6 / cpu->readings[moment % MOMENTS].took_ns;

					slowest = speed < slowest ? speed : slowest;
					mean += speed / count;
					read++;
				}
			if (read == count)
				sum += together ? slowest : mean, moments++;
		}
		printf("%g\n", moments ? sum / moments : 0);
	}
}
