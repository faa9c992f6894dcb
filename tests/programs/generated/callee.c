/* A user's own library. Unlike an OpenMP runtime, it may be called from any signal handler and left by longjmp. */

long callee_leaf(long value)
{
	return 3 * value + 1;
}

long callee_apply(void (*callback)(void *), void *argument, long value)
{
	callback(argument);
	return value ^ 85;
}
