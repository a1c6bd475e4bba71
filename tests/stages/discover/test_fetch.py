import asyncio
import contextlib
import gzip
import itertools
import time

import pytest

from tests.support.site import Site
from trinity.config.tables import Discover
from trinity.stages.discover.documents.fetch import Fetcher, is_public
from trinity.stages.discover.documents.reader import Unreadable


def fetch(site, *urls, **settings):
    """Each body, or why there is none."""
    config = Discover(topic="t", **{"allow_private": [site.host], "fetch_delay": 0} | settings)

    async def go():
        async with contextlib.aclosing(Fetcher(config)) as fetcher:
            return await asyncio.gather(*map(fetcher.fetch, urls), return_exceptions=True)

    return [str(each) if isinstance(each, Unreadable) else each.data for each in asyncio.run(go())]


def test_a_private_address_is_not_even_asked_unless_it_is_allowed(site):
    page = site.serve("/a", "text")
    spellings = [
        page.replace("127.0.0.1", host) for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]")
    ]
    assert all("private address" in each for each in fetch(site, *spellings, allow_private=[]))
    assert site.paths == [] and fetch(site, page) == [b"text"]


def test_a_redirect_cannot_lead_to_a_private_address_or_another_scheme(site, tmp_path):
    with Site() as inner:
        away, local = site.redirect("/a", inner.serve("/secret", "x")), site.redirect("/b", (tmp_path / "x").as_uri())
        first, second = fetch(site, away, local)
        site.redirect("/robots.txt", inner.url + "/robots.txt")
        [third] = fetch(site, site.serve("/c", "text"))
        assert "private address" in first and "not a plain http" in second and "private address" in third
        assert inner.paths == []


def test_addresses_are_judged_by_what_they_stand_for():
    private = [
        "10.1.2.3",
        "192.168.0.9",
        "169.254.7.7",
        "100.64.0.9",
        "0.0.0.0",
        "224.0.0.9",
        "::1",
        "fd00::9",
        "fe80::9",
    ]
    private += ["fec0::9", "::ffff:10.1.2.3", "64:ff9b::10.1.2.3", "2002:a01:203::", "::10.1.2.3"]
    assert [address for address in private if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::9", "64:ff9b::93.184.216.34"]))


def test_robots_txt_is_asked_once_and_obeyed_after_redirects_too(site):
    site.serve("/robots.txt", "User-agent: *\nDisallow: /closed\nDisallow: /*.pdf$\n")
    urls = [site.serve("/open", "text"), site.serve("/closed/a", "x"), site.serve("/b.pdf", "x")]
    allowed, *refused = fetch(site, *urls, site.redirect("/door", "/closed/a"))
    assert allowed == b"text" and all("robots.txt" in each for each in refused)
    assert site.paths == ["/robots.txt", "/open", "/door"]


def test_a_site_whose_robots_txt_fails_is_left_alone(site):
    site.pages["/robots.txt"] = 503, {}, b""
    assert "HTTP 503" in fetch(site, site.serve("/a", "x"))[0] and site.paths == ["/robots.txt"]


def test_requests_to_a_site_keep_the_pause_that_it_asks_for_and_carry_no_cookie(site):
    site.pages["/robots.txt"] = 200, {"set-cookie": "a=b"}, b"User-agent: *\nCrawl-delay: 0.1\n"
    fetch(site, site.serve("/a", "x"), site.serve("/b", "x"))
    assert all(later[1] - earlier[1] >= 0.1 for earlier, later in itertools.pairwise(site.log))
    assert [(headers["user-agent"], "cookie" in headers) for *_, headers in site.log] == [
        ("TrinityDiscover", False)
    ] * 3


def test_each_limit_costs_only_its_own_page(site):
    site.pages["/endless"] = 200, {}, itertools.repeat(b"x" * 50_000)
    site.pages["/bomb"] = 200, {"content-encoding": "gzip"}, gzip.compress(bytes(20_000_000))
    site.pages["/cut"] = 200, {"content-length": "1000"}, b"only this"
    site.pages["/drip"] = 200, {}, (time.sleep(0.1) or b"x" for _ in range(50))
    site.redirect("/loop", "/loop")
    problems = {
        "/endless": "source_mb",
        "/bomb": "source_mb",
        "/cut": "could not be fetched",
        "/drip": "fetch_seconds",
        "/loop": "redirects",
        "/missing": "HTTP 404",
    }
    urls = [site.url + path for path in problems]
    *failed, sound = fetch(site, *urls, site.serve("/a", "text"), source_mb=0.5, fetch_seconds=1, redirects=2)
    assert [(why, said) for why, said in zip(problems.values(), failed, strict=True) if why not in said] == []
    assert sound == b"text" and site.paths.count("/loop") == 3


@pytest.mark.parametrize("url", ["", "ftp://{}/a", "http://user:word@{}/a", "http://[", "http://127.0.0.1:99999/"])
def test_a_strange_url_is_refused(site, url):
    assert "not a plain http" in fetch(site, url.format(site.host))[0] and site.paths == []
