import pytest

from perdure.manifests import ManifestError, load_app
from perdure_sidecar.tracing.settings import Otlp, resolve

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture
def read(tmp_path):
    def read(tracing="{}", **variables):
        """Variables in lower case get the OTLP prefix."""
        environ = {OTLP + k.upper() if k.islower() else k: v for k, v in variables.items()}
        (file := tmp_path / "config.yaml").write_text(f"spec:\n  tracing: {tracing}\n")
        app = load_app([file], [], app_id="orders", namespace="shop", environ=environ)
        return resolve(app.configuration.spec.tracing, environ)

    return read


@pytest.mark.parametrize(
    ("tracing", "variables", "sampling"),
    [
        ("{}", {}, None),
        ("{samplingRate: '1'}", {}, None),
        ("{samplingRate: '0', stdout: true}", {"endpoint": "not an address"}, None),
        ("{stdout: true}", {"OTEL_SDK_DISABLED": "true"}, None),
        ("{}", {"endpoint": "a:1", "OTEL_TRACES_EXPORTER": "none"}, None),
        ("{stdout: 'true'}", {}, 0.0001),
        ("{otel: {endpointAddress: 'a:1'}}", {"endpoint": "b:2"}, 0.0001),
        ("{samplingRate: 0.5, stdout: true}", {}, 0.5),
        ("{samplingRate: ' 100 ', stdout: true}", {}, 1),
        ("{}", {"endpoint": "a:1"}, 1),
        ("{samplingRate: 1e-2}", {"endpoint": "a:1"}, 0.01),
    ],
)
def test_sampling(read, tracing, variables, sampling):
    settings = read(tracing, **variables)
    assert (settings and settings.sampling) == sampling


@pytest.mark.parametrize(
    ("otel", "variables", "expected"),
    [
        ("{endpointAddress: 'a:1'}", {"endpoint": "http://b:2"}, ("https://a:1", True, 10, {})),
        (
            "{endpointAddress: 'a:1', protocol: HTTP, isSecure: false, timeout: 1m}",
            {"timeout": "5"},
            ("http://a:1/v1/traces", False, 60, {}),
        ),
        ("{endpointAddress: 'http://a/in', protocol: http}", {}, ("http://a/in", False, 10, {})),
        (
            "{endpointAddress: 'a:1', headers: ['A=b=c', {name: n, value: 7}]}",
            {"headers": "a=old, Key=Basic%20x,"},
            ("https://a:1", True, 10, {"a": "b=c", "n": "7", "key": "Basic x"}),
        ),
        (
            "{endpointAddress: 'a:1', headers: [{name: n, value: v, secretKeyRef: {name: ''}}]}",
            {},
            ("https://a:1", True, 10, {"n": "v"}),
        ),
        ("{}", {"endpoint": "a:1", "timeout": "2500"}, ("https://a:1", True, 2.5, {})),
        ("{}", {"endpoint": "a:1", "insecure": "true"}, ("http://a:1", True, 10, {})),
        (
            "{}",
            {"endpoint": "http://a/", "protocol": "http/protobuf"},
            ("http://a/v1/traces", False, 10, {}),
        ),
        (
            "{}",
            {"endpoint": "a:1", "traces_endpoint": "http://b/in", "traces_protocol": "http/json"},
            ("http://b/in", False, 10, {}),
        ),
    ],
)
def test_the_collector(read, otel, variables, expected):
    assert read(f"{{otel: {otel}}}", **variables).otlp == Otlp(*expected)


@pytest.mark.parametrize(
    ("otel", "variables", "message"),
    [
        ("headers: [{name: k, secretKeyRef: {name: s}}]", {}, "dapr.io/env-from-secret"),
        ("headers: [{name: k, envRef: KEY}]", {}, "'KEY' is not set"),
        ("headers: [{name: k, envRef: DAPR_API_TOKEN}]", {"DAPR_API_TOKEN": "hush"}, "reserved"),
        ("headers: [{name: k, envRef: KEY}]", {"KEY": "hush", "DAPR_ENV_KEYS": "A"}, "ENV_KEYS"),
        ("headers: [{name: k, envRef: KEY}]", {"KEY": "hush\nx: y"}, "one line of ASCII"),
        ("headers: [{name: k, valueFrom: x}]", {}, "valueFrom is not a known key"),
        ("headers: ['Authorization: hush']", {}, "name=value"),
        ("headers: ['Authorization: hush=']", {}, "name is not valid"),
        ("headers: []", {"headers": "Bearer hush"}, f"{OTLP}HEADERS: a header has no '='"),
        ("protocol: thrift", {}, "'grpc' or 'http'"),
        ("timeout: 30", {}, "it has no unit"),
        ("headers: []", {"timeout": "10s"}, "milliseconds"),
        ("headers: []", {"protocol": "udp"}, "grpc or http/protobuf"),
        ("endpointAddress: 'a:port'", {}, "HOST:PORT"),
        ("endpointAddress: 'https://me:hush@a'", {}, "Send credentials in a header"),
        ("endpointAddress: 'http://a', isSecure: true", {}, "contradicts"),
        ("isSecure: true", {}, "begins with http://"),
        ("samplingRate: '1'", {}, "Put it under spec.tracing"),
    ],
)
def test_what_cannot_be_used_is_refused_and_no_secret_is_shown(read, otel, variables, message):
    with pytest.raises(ManifestError, match=message) as caught:
        read(f"{{otel: {{{otel}}}}}", endpoint="http://a:1", **variables)
    assert "hush" not in str(caught.value)
    assert all(problem.cause and problem.remedy for problem in caught.value.problems)


@pytest.mark.parametrize("rate", ["10%", "-1", "0,5", "nan", "true"])
def test_a_rate_that_is_no_share_is_refused(read, rate):
    with pytest.raises(ManifestError, match=r"config\.yaml:2: .* is not a share"):
        read(f"{{samplingRate: '{rate}'}}")
