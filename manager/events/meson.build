manager_sources += files('envelope.c', 'events.c', 'outbox.c', 'redis.c', 'redis_url.c')
manager_deps += [dependency('hiredis'), dependency('libevent_openssl'), dependency('libssl')]

unit_tests += 'events'
fuzzers += 'envelope'
