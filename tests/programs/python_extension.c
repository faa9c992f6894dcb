/* A user's own library, which Python calls through ctypes. */
#include <time.h>

void smooth(double seconds)
{
	clock_t end = clock() + seconds * CLOCKS_PER_SEC;

	while (clock() < end)
		for (volatile int i = 0; i < 200000; i++) /* @smooth */
			;
}
