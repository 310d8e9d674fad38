import pytest

from .agentarea import SCHEMA, Postgres, Redis


@pytest.fixture
def make_redis():
    """make_redis(ARG...) gives a Redis that has not been started."""
    servers = []

    def make(*args, **options):
        servers.append(Redis(*args, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()


@pytest.fixture
def redis(make_redis):
    return make_redis().start()


@pytest.fixture(scope="session")
def postgres_cluster(isolated_host):
    cluster = Postgres().start()
    yield cluster
    cluster.close()


@pytest.fixture
def postgres(postgres_cluster):
    """A running Postgres with AgentArea's two tables, empty."""
    postgres_cluster.start().sql(SCHEMA)
    return postgres_cluster
