"""A real Kubernetes API server on loopback, with RBAC on. It has no kubelet and no controllers."""

import contextlib
import json
import secrets
import socket
import subprocess

import yaml

from tests.support.cluster import wait_until
from tests.support.needs import ROOT, lacking, program

_TOOLS = ROOT / ".tools/kubernetes/bin"


def _tool(name):
    return _TOOLS / name if (_TOOLS / name).exists() else lacking(f"{name} is not installed")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class KubernetesApi:
    def __init__(self, folder, port, token):
        self._folder, self._port = folder, port
        self.admin_config = self.config_for("admin", token)

    def config_for(self, user, token):
        """A file for KUBECONFIG."""
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._folder / "certs/apiserver.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

    def kubectl(self, *words, input=None, check=True):
        """Run kubectl as the administrator."""
        flags = [f"--kubeconfig={self.admin_config}", f"--cache-dir={self._folder / 'cache'}"]
        command = [_tool("kubectl"), *flags, *words]
        done = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words).stdout)


@contextlib.contextmanager
def kubernetes_api(folder):
    (client, peer, port), token = _free_ports(3), secrets.token_hex(12)
    key, log = folder / "accounts.key", folder / "servers.log"
    subprocess.run([program("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = [
        _tool("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls=http://127.0.0.1:{client}",
        f"--advertise-client-urls=http://127.0.0.1:{client}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    server = [
        _tool("kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{client}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder / 'certs'}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        # No controller is there to make each namespace's default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    api = KubernetesApi(folder, port, token)
    with log.open("w") as output, contextlib.ExitStack() as stack:
        processes = []
        for command in (etcd, server):
            process = subprocess.Popen(command, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def is_ready():
            assert all(process.poll() is None for process in processes), log.read_text()[-2000:]
            return api.kubectl("get", "--raw=/readyz", check=False).returncode == 0

        wait_until(is_ready, 180, "the API server", pause=1)
        yield api
