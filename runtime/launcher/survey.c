/* Measures files for the manager, which may not enter a tenant's directories. */
#include "runtime/launcher/state.h"

#include "base/fd.h"
#include "base/units.h"
#include "runtime/disk_survey.h"

#include <sys/resource.h>

enum {
    SURVEY_NICENESS = 10
};

struct survey {
    LIST_ENTRY(survey) link;
    struct launcher *launcher;
    uint64_t request;
    struct strv slots;
};

static int run(void *userdata, struct msg *output, struct error *err)
{
    const struct survey *survey = userdata;
    const struct launcher_config *config = survey->launcher->config;
    AUTO_CLOSE int state_fd = open(config->state_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    AUTO_CLOSE int data_fd = open(config->data_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    setpriority(PRIO_PROCESS, 0, SURVEY_NICENESS);
    int fd = disk_survey(&(struct disk_config){ state_fd, data_fd }, &survey->slots, err);
    if (fd >= 0)
        msg_put_fd(output, fd);
    return fd;
}

static int add_owned_slots(const struct launcher *launcher, struct strv *slots, struct error *err)
{
    for (size_t i = 0, count = slots->len; i < count; i++) {
        uint64_t owner;

        if (parse_uint(slots->items[i], 0, UINT32_MAX, &owner, err) < 0)
            return error_code(err);
        for (uint32_t slot = 0; disk_watch_next_owned(launcher->disk, (uint32_t)owner, &slot);
             slot++)
            if (strv_addf(slots, "%u", slot) < 0)
                return error_oom(err);
    }
    return 0;
}

static void survey_free(struct survey *survey)
{
    LIST_REMOVE(survey, link);
    strv_done(&survey->slots);
    free(survey);
}

static void on_done(void *userdata, struct msg *output, const struct error *err)
{
    struct survey *survey = userdata;

    control_reply(survey->launcher, survey->request, err, err ? -1 : msg_get_fd(output));
    survey_free(survey);
}

void survey_start(struct launcher *launcher, struct msg *request)
{
    struct survey *survey = calloc(1, sizeof *survey);
    const struct job_spec spec = { .run = run, .done = on_done, .userdata = survey };
    const uint64_t id = msg_get_u64(request);
    struct error err = { ENOMEM, "out of memory" };

    if (!survey) {
        control_reply(launcher, id, &err, -1);
        return;
    }
    *survey = (struct survey){ .launcher = launcher, .request = id };
    LIST_INSERT_HEAD(&launcher->surveys, survey, link);
    msg_get_strv(request, &survey->slots);
    if (msg_end(request) < 0 || add_owned_slots(launcher, &survey->slots, &err) < 0 ||
        job_start(&launcher->jobs, launcher->base, &spec, &err) < 0)
        on_done(survey, NULL, &err);
}

void surveys_done(struct launcher *launcher)
{
    for (struct survey *next, *survey = LIST_FIRST(&launcher->surveys); survey; survey = next) {
        next = LIST_NEXT(survey, link);
        survey_free(survey);
    }
}
