/* Typed messages with fds, between our own processes, over SOCK_SEQPACKET.
 *
 * A message is a type and a row of fields, which the receiver reads in the order that they were
 * written. The receiver trusts none of it. Putting and getting return no error: a field that does
 * not fit, is missing or is malformed marks the message as bad and reads as 0, "" or -1. The
 * sender learns of it from msg_send; the receiver reads all fields, then calls msg_end. */
#pragma once

#include "base/buf.h"
#include "base/error.h"
#include "base/strv.h"

#define MSG_MAX_BYTES (192 * 1024) /* fits the default socket buffer */
#define MSG_MAX_FDS 16

struct msg {
    uint32_t type;
    struct buf body;
    size_t read_pos;
    int fds[MSG_MAX_FDS]; /* owned until msg_get_fd hands them out */
    size_t n_fds;
    size_t next_fd;
    bool bad;
};

/* Start from { .type = ... } to send, or { 0 } to receive. Wipes the body and closes the fds. */
void msg_done(struct msg *m);
#define AUTO_MSG CLEANUP(msg_done)

/* Two connected, blocking sockets. */
MUST_USE int msg_socketpair(int ret_fds[2], struct error *err);

void msg_put_u32(struct msg *m, uint32_t value);
void msg_put_u64(struct msg *m, uint64_t value);
void msg_put_bytes(struct msg *m, const void *data, size_t n);
void msg_put_str(struct msg *m, const char *s); /* NULL travels as "" */
void msg_put_strv(struct msg *m, const struct strv *v);
void msg_put_error(struct msg *m, const struct error *err); /* NULL for success */
void msg_put_fd(struct msg *m, int fd);                     /* takes the fd over */

uint32_t msg_get_u32(struct msg *m);
uint64_t msg_get_u64(struct msg *m);
/* These two point into the message. A string that holds a NUL is malformed. */
const void *msg_get_bytes(struct msg *m, size_t *ret_len);
const char *msg_get_str(struct msg *m);
void msg_get_strv(struct msg *m, struct strv *v);    /* appends copies */
int msg_get_error(struct msg *m, struct error *err); /* 0, or the sender's negative errno */
int msg_get_fd(struct msg *m);                       /* the caller owns it */

/* 0 if every field and fd was there and none is left over, else -EBADMSG. */
MUST_USE int msg_end(const struct msg *m);

/* Returns 0, -EAGAIN on a full non-blocking socket, -EMSGSIZE for a bad message, or another
 * negative errno. The caller still owns the message. */
MUST_USE int msg_send(int socket_fd, const struct msg *m);

/* Replaces *m. Returns 1 for a message and 0 once the peer has closed, -EAGAIN on an empty
 * non-blocking socket, -EBADMSG for what is no message, or another negative errno. */
MUST_USE int msg_recv(int socket_fd, struct msg *m);

/* Messages that wait for room in a non-blocking socket. Start from { 0 }. */
struct msg_queue {
    struct msg_queue_entry *first, *last;
    size_t bytes;
};

#define MSG_QUEUE_MAX_BYTES (64 * MIB)

void msg_queue_done(struct msg_queue *q);

/* Sends m, or keeps it behind those that wait; either way m is left empty. Returns as
 * msg_queue_flush does, or -ENOBUFS when the queue is full. */
MUST_USE int msg_queue_send(struct msg_queue *q, int socket_fd, struct msg *m);

/* Returns 0 when nothing waits, 1 to be called again once the socket is writable, or a negative
 * errno. */
MUST_USE int msg_queue_flush(struct msg_queue *q, int socket_fd);
