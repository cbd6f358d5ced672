"""What vLLM does with each family, one file for each. A family with no profile is not judged."""

from ckptfix.engines.vllm.profile import Profile
from ckptfix.engines.vllm.profiles import gpt_oss, nemotron_h

PROFILES: dict[str, Profile] = {profile.family: profile for profile in (gpt_oss.PROFILE, nemotron_h.PROFILE)}
