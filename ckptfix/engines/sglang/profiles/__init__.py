"""What SGLang does with each family, one file for each. A family with no profile is not judged."""

from ckptfix.engines.sglang.profile import SglangProfile
from ckptfix.engines.sglang.profiles import gpt_oss, nemotron_h

PROFILES: dict[str, SglangProfile] = {profile.family: profile for profile in (gpt_oss.PROFILE, nemotron_h.PROFILE)}
