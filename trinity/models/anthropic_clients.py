"""The SDK's clients for Claude: at Anthropic or a server like it, on Bedrock, and on Vertex."""

import os
from typing import Any

import anthropic

from trinity.config.model import ModelConfig
from trinity.config.presets import url_of, uses_bearer

ClaudeClient = anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex


def client_for(config: ModelConfig, key: str | None) -> ClaudeClient:
    url = url_of(config)
    # Every attempt has to pass the cap and reach the ledger.
    common: dict[str, Any] = {"timeout": config.timeout_seconds, "max_retries": 0}
    if config.provider == "bedrock":
        return anthropic.AsyncAnthropicBedrock(api_key=key, base_url=url, **common)
    if config.provider == "vertex":
        region = os.environ.get("CLOUD_ML_REGION") or "global"
        return anthropic.AsyncAnthropicVertex(region=region, access_token=key, base_url=url, **common)
    key, bearer = key or "none", uses_bearer(config)  # The SDK insists on a key, even for a server that does not.
    return anthropic.AsyncAnthropic(
        api_key=None if bearer else key,
        auth_token=key if bearer else None,
        base_url=str(url).removesuffix("/v1"),
        default_headers={"anthropic-version": config.api_version} if config.api_version else None,
        **common,
    )


def credential_errors(config: ModelConfig) -> tuple[type[Exception], ...]:
    """What a cloud's own library raises when it cannot sign a request."""
    if config.provider == "bedrock":
        from botocore.exceptions import BotoCoreError

        return (BotoCoreError,)
    if config.provider == "vertex":
        from google.auth.exceptions import GoogleAuthError

        return (GoogleAuthError,)
    return ()
