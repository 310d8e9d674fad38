"""An OpenID provider that serves its keys, and signs whatever a test asks for."""

import http.server
import json
import threading
import time
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from .wait import TIMEOUT

AUDIENCE = "bulkhead"


def public_jwk(key, kid):
    if isinstance(key, rsa.RSAPrivateKey):
        return {**json.loads(jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key())), "kid": kid}
    point = key.public_key().public_numbers()
    x, y = (jwt.utils.base64url_encode(n.to_bytes(32, "big")).decode() for n in (point.x, point.y))
    return {"kty": "EC", "crv": "P-256", "x": x, "y": y, "kid": kid}


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


class Provider:
    def __init__(self):
        self.keys = {"rsa": rsa.generate_private_key(65537, 2048), "ec": new_key()}
        self.key_fetches = 0
        self.grants = []  # each code or refresh token that it was shown
        self.down = False
        self.answering = threading.Event()  # while it is clear, a reply is held back
        self.answering.set()
        provider = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.dumps(provider.document(self.path)).encode()
                if self.path == "/keys":
                    provider.answering.wait(TIMEOUT)
                self.send_response(503 if provider.down else 200)
                self.end_headers()
                self.wfile.write(body)

            def do_POST(self):
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                reply = provider.grant(dict(parse_qsl(form)))
                self.send_response(400 if "error" in reply else 200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *args):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 64

        self.server = Server(("127.0.0.1", 0), Handler)
        self.issuer = f"http://127.0.0.1:{self.server.server_port}"
        self.settings = {"BULKHEAD_OIDC_ISSUER": self.issuer, "BULKHEAD_OIDC_AUDIENCE": AUDIENCE,
                         "BULKHEAD_OIDC_ADMINS": "group:admins"}

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.server.shutdown()
        self.server.server_close()

    def document(self, path):
        if path != "/keys":
            return {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys",
                    "authorization_endpoint": f"{self.issuer}/authorize",
                    "token_endpoint": f"{self.issuer}/token"}
        self.key_fetches += 1
        return {"keys": [public_jwk(key, kid) for kid, key in self.keys.items()]}

    def grant(self, form):
        """An email address is the code, and the refresh token, of the person who has it."""
        shown = form.get("code") or form["refresh_token"]
        self.grants.append(shown)
        self.answering.wait(TIMEOUT)
        if "@" not in shown:
            return {"error": "invalid_grant"}
        return {"access_token": self.token(shown), "refresh_token": shown}

    def token(self, user, *groups, kid="rsa", key=None, algorithm=None, header=None, **claims):
        """A claim whose value is None is left out."""
        claims = {"iss": self.issuer, "aud": AUDIENCE, "sub": f"id-of-{user}", "email": user,
                  "email_verified": True, "groups": groups, "exp": time.time() + 3600, **claims}
        return jwt.encode({name: value for name, value in claims.items() if value is not None},
                          None if algorithm == "none" else key or self.keys[kid],
                          algorithm or ("RS256" if kid == "rsa" else "ES256"),
                          {"kid": kid, **(header or {})})
