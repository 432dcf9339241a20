"""However a path is written, a workflow route is never left for daprd to answer."""

from aiohttp.http import RawRequestMessage
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from perdure_sidecar.api.listeners import _tidied

NAMES = st.lists(st.sampled_from(["v1.0", "a", "%2F", "%2E%2E", "...", "%FF"]), min_size=1)
NOISE = st.sampled_from(["/", "//", "///", "/./", "/x/../", "/x/y/..//../"])


@settings(derandomize=True)
@given(NAMES, st.data())
def test_noise_between_the_names_changes_neither_the_route_nor_what_is_relayed(names, data):
    path = "".join(data.draw(NOISE) + name for name in names) + data.draw(st.just("") | NOISE)
    url = URL.build(path=path, query_string="a=%20&b", encoded=True)
    head = RawRequestMessage("GET", path, *[None] * 7, url)
    tidied = _tidied(head)
    assert tidied.url.raw_path_qs == "/" + "/".join(names) + "?a=%20&b"
    assert tidied.path == path
