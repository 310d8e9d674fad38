/* The descriptors that the manager is started with. The launcher keeps the listeners open, so
 * clients wait in their backlog while one manager gives way to the next. */
#pragma once

enum {
    MANAGER_FD_LAUNCHER = 3, /* requests to the launcher */
    MANAGER_FD_TCP = 4,      /* listening: the API and ingress */
    MANAGER_FD_UNIX = 5,     /* listening: the commands */
    MANAGER_FD_GATEWAY = 6,  /* the gateway's reports */
    MANAGER_FD_FETCHER = 7,  /* the fetcher's program */
};
