import pytest

from harness.fleet import Fleet


@pytest.fixture
def make_fleet():
    """make_fleet(SETTING="value", ...) gives a Fleet in which only Postgres runs."""
    fleets = []

    def make(**options):
        fleets.append(Fleet(**options))
        return fleets[-1]

    yield make
    for fleet in fleets:
        fleet.close()


@pytest.fixture
def fleet(make_fleet):
    """Three hosts with a cell each. The test plays Nomad's part, with Host.hold()."""
    return make_fleet().start().hold_by_hand()
