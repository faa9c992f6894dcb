/* All of its work is in a library. */
int play(void);

int main(void)
{
	return play();
}
