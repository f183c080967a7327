"""A cluster's keys and addresses.

Dask is always given one concrete address. For any other it would ask the system for its route to a
public server, or listen on every interface.
"""

import datetime
import ipaddress
import socket

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security

from ...errors import InvalidRequestError

LOOPBACK = "127.0.0.1"
#: With a plain "tls", a worker looks up a route even if it has been given its address.
PROTOCOL = "tls://"
ASK_FOR_ADDRESS = "Give address=, the one by which the hosts reach this machine."


def new_keys() -> tuple[str, str]:
    """Returns a self-signed certificate and its private key.

    That of `Security.temporary` starts now, so a host whose clock is behind would refuse it.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpusession")])
    now, year = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=365)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - year,
        not_valid_after=now + year,
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), secret.decode()


def security(certificate: str, key: str) -> Security:
    """Returns settings under which both ends of every connection must have this key."""
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        tls_client_cert=certificate,
        tls_client_key=key,
        tls_scheduler_cert=certificate,
        tls_scheduler_key=key,
        tls_worker_cert=certificate,
        tls_worker_key=key,
    )


def own_address(name: object) -> str:
    """Returns the IP address for *name*, if that is a single address of this machine."""
    problem = f"The scheduler cannot listen on {name!r}"
    if not isinstance(name, str) or not name:
        raise InvalidRequestError(f"{problem}, which is no address.", fix=ASK_FOR_ADDRESS)
    try:
        family, kind, _, _, place = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)[0]
        address = ipaddress.ip_address(place[0])
        if (getattr(address, "ipv4_mapped", None) or address).is_unspecified:
            problem += ", which stands for every address."
            raise InvalidRequestError(problem, fix=ASK_FOR_ADDRESS)
        with socket.socket(family, kind) as trial:
            trial.bind(place)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidRequestError(f"{problem}: {cause}.", fix=ASK_FOR_ADDRESS) from None
    return str(address)


def as_host(address: str) -> str:
    """Spells an IP address as Dask takes it for `host`."""
    return f"{PROTOCOL}[{address}]" if ":" in address else f"{PROTOCOL}{address}"
