"""The SDK's clients for Claude: at Anthropic or a server like it, on Bedrock, and on Vertex."""

import os
from typing import Any

import anthropic

from trinity.config.model import ModelConfig
from trinity.config.presets import at_own_host, same_origin, url_of, uses_bearer
from trinity.config.services import CLOUDS, SERVICES

ClaudeClient = anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex


def client_for(config: ModelConfig, key: str | None) -> ClaudeClient:
    url, bearer = url_of(config), uses_bearer(config) or config.provider in CLOUDS
    if key is None and not (config.provider in CLOUDS and at_own_host(config)):
        key = "none"  # Without a key, the SDK would look for the user's credentials and send those.
    headers = _without_custom_headers(config)
    if key and headers:
        headers |= {"authorization": f"Bearer {key}"} if bearer else {"x-api-key": key}
    common: dict[str, Any] = {
        "timeout": config.timeout_seconds,
        "max_retries": 0,  # Every attempt has to pass the cap and reach the ledger.
        "http_client": anthropic.DefaultAsyncHttpxClient(follow_redirects=False),  # A redirect takes x-api-key along.
        "default_headers": headers | ({"anthropic-version": config.api_version} if config.api_version else {}),
    }
    if config.provider == "bedrock":
        return anthropic.AsyncAnthropicBedrock(api_key=key, base_url=url, **common)
    if config.provider == "vertex":
        region = os.environ.get("CLOUD_ML_REGION") or "global"
        return anthropic.AsyncAnthropicVertex(region=region, access_token=key, base_url=url, **common)
    return anthropic.AsyncAnthropic(
        api_key=None if bearer else key,
        auth_token=key if bearer else None,
        base_url=str(url).removesuffix("/v1"),
        **common,
    )


def _without_custom_headers(config: ModelConfig) -> dict[str, str | anthropic.Omit]:
    """The SDK adds ANTHROPIC_CUSTOM_HEADERS, which often hold a key. Omit them for a host of the table's own."""
    chosen = os.environ.get(SERVICES[config.provider].url_variable or "")
    if at_own_host(config) or same_origin(url_of(config), chosen):
        return {}
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    return {line.partition(":")[0].strip().lower(): anthropic.omit for line in lines if ":" in line}


def credential_errors(config: ModelConfig) -> tuple[type[Exception], ...]:
    """What a cloud's own library raises when it cannot sign a request."""
    if config.provider == "bedrock":
        from botocore.exceptions import BotoCoreError

        return (BotoCoreError,)
    if config.provider == "vertex":
        from google.auth.exceptions import GoogleAuthError

        return (GoogleAuthError,)
    return ()
