/* Smooths an array in one short parallel region after another. Usage: short_regions STEPS */
#include <stdio.h>
#include <stdlib.h>

#define POINTS 20000

int main(int argc, char **argv)
{
	static double grid[2][POINTS];
	long steps = argc == 2 ? atol(argv[1]) : 0;

	for (int i = 0; i < POINTS; i++)
		grid[0][i] = grid[1][i] = 1 + i % 7;
	for (long step = 0; step < steps; step++) {
		const double *from = grid[step % 2];
		double *to = grid[1 - step % 2];

#pragma omp parallel for
		for (int i = 1; i < POINTS - 1; i++)
			to[i] = (from[i - 1] + from[i] + from[i + 1]) / 3;
		if (step % 2500 == 0)
			fputs("step\n", stderr);
	}
	printf("%f\n", grid[0][POINTS / 2]);
}
