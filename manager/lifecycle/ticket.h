/* A ticket is an order under way. ticket.c gives those of one id their turns, and order.c, change.c
 * and service.c have their steps. Private to this folder. */
#pragma once

#include "manager/instance/index.h"
#include "manager/lifecycle/order.h"

struct ticket {
    TAILQ_ENTRY(ticket) link;
    struct manager *manager;
    struct order order; /* its strings and its spec are ours */
    uint64_t serial;
    order_done_fn *done;
    void *userdata;

    struct event *turn;
    void (*step)(struct ticket *ticket); /* what to do on its turn */
    struct ticket *next;                 /* for the same id */
    unsigned place;                      /* how many were ahead of it */
    bool queued;

    struct instance *instance; /* referenced */
    bool made_instance;        /* so it also takes it away if the order fails */
    cJSON *amended;            /* the spec that an ORDER_AMEND comes to */
    enum order_change change;
    struct validation validation;
    bool validated, rejected, stored;
    struct instance_draft draft;
    struct image_wait *pull;
    struct image *image; /* what that gave, held for the launch */
    struct instance_waiter waiter;
    struct error failure; /* to report once what failed has been taken away */

    /* change.c */
    struct instance *trial;
    struct package *package; /* what the trial installed, held for the launch */
    struct history *history;
    uint64_t made_at_ms;
    struct sandbox_request *amendment;
    bool closed_gate, way_back, slept;
    bool hurried; /* it waits for no trial: the instance's end is behind it, or its client polls */
    bool abrupt;  /* nor for the calls in flight, which only a stop lets finish */
};

/* Runs `step` once the ticket has its id's turn, perhaps at once, or answers that too many wait. */
void ticket_take_turn(struct ticket *ticket, void (*step)(struct ticket *ticket));
void ticket_give_up_turn(struct ticket *ticket);

/* Each ends the ticket and frees it. err is NULL for success. */
void ticket_answer(struct ticket *ticket, const struct error *err);
void ticket_refuse(struct ticket *ticket, int code, const char *fmt, ...) PRINTF(3, 4);

/* Iterates over the tickets whose draft is about to replace their instance: pass NULL for the
 * first. */
const struct ticket *ticket_next_change(const struct manager *manager,
                                        const struct ticket *previous);

/* Ends the tickets that are pulling an image for this instance, which has been deleted. */
void ticket_cancel_pulls(const struct instance *instance);

/* Closes the instance's gate until the ticket ends. `drained` gets the ticket. */
void ticket_close_gate(struct ticket *ticket, void (*drained)(void *ticket));

/* Holds the trial's image and package until the ticket ends. */
void ticket_keep_pinned(struct ticket *ticket, const struct instance *trial);

/* The first step of every ticket. */
void order_run(struct ticket *ticket);

/* The steps that follow for an instance that exists. The first needs a validated draft. */
void change_apply(struct ticket *ticket);
void change_refresh(struct ticket *ticket);
void change_restart(struct ticket *ticket);
void service_stop(struct ticket *ticket);
void service_start(struct ticket *ticket);
