"""A person, as a caller of `per_user` instances."""

import copy


class Person:
    """Has a personal token, unless `token` is given."""

    def __init__(self, daemon, name, token=None):
        self.name = name
        token = token or daemon.api.post("/tokens", {"user": name}, expect=201).json["token"]
        self.api = daemon.api.with_token(token)

    def give(self, instance, value, name="KEY", expect=200, **more):
        body = {"value": value, **more} if value is not None else {"agree": True, **more}
        return self.api.put(f"/me/secrets/{instance.id}/{name}", body, expect=expect).json

    def agree(self, instance, name="KEY", **options):
        return self.give(instance, None, name, **options)

    def take_back(self, instance, name="KEY", expect=200):
        self.api.delete(f"/me/secrets/{instance.id}/{name}", expect=expect)

    def sees(self, instance):
        servers = self.api.get("/me", expect=200).json["servers"]
        return next(server for server in servers if server["instance_id"] == instance.id)

    def own(self, instance):
        """The instance, with a new session of theirs for `mcp` and `sh`."""
        theirs = copy.copy(instance)
        theirs.mcp = instance.connect(self.api.token)
        return theirs
