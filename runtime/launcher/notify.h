/* What systemd is told, over the socket that it names in NOTIFY_SOCKET. Without one, nothing. */
#pragma once

/* Takes systemd's variables out of the environment: no child may speak for the service. Returns the
 * watchdog's period in milliseconds, or 0. */
unsigned notify_start(void);

/* Lines such as "READY=1". */
void notify(const char *state);
void notify_reloading(void);
