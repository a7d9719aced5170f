/* Preloaded, it stops a process that has the text of STOP_AT in an argument. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void stop(int argc, char **argv)
{
	for (int i = 1; i < argc; i++)
		if (strstr(argv[i], getenv("STOP_AT")))
			raise(SIGSTOP);
}
