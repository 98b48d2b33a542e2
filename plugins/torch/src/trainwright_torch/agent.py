"""A local model in the agent's seat."""

from collections.abc import Sequence

from trainwright import DIALECTS, Engine, Message, Policy, Profile, Tool, Turn, charge
from trainwright_torch.config import OuterConfig
from trainwright_torch.learner import Learner
from trainwright_torch.model_thread import in_model_thread
from trainwright_torch.policy import SampledPolicy
from trainwright_torch.sampler import Sampler


async def load_agent(engine: Engine, config: OuterConfig) -> Learner:
    return await in_model_thread(Learner, await engine.model(config.model), config)


class AgentPolicy(SampledPolicy):
    def __init__(self, sampler: Sampler, config: OuterConfig, seed: int) -> None:
        super().__init__(
            sampler,
            temperature=config.temperature,
            max_tokens=config.max_tokens,
            context=config.context_tokens,
            seed=seed,
        )
        self.profile = config.profile(sampler.learner.source)

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        turn = await super().act(messages, tools)
        charge(len(turn.prompt_ids), len(turn.sampled_ids), 0.0)
        return turn


class Demonstration:
    """A scripted policy's calls, as the tokens with which the model would have made them."""

    def __init__(self, teacher: Policy, learner: Learner, profile: Profile) -> None:
        self._teacher, self.profile = teacher, profile
        self.transcript = learner.transcript()

    async def act(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Turn:
        turn = await self._teacher.act(messages, tools)
        text = "\n".join(DIALECTS[self.profile.dialect].write(call, tools) for call in turn.calls) or turn.text
        tokens = [*self.transcript.encode(text), self.transcript.end]
        return self.transcript.record(self.transcript.prompt(messages, tools), tokens, (), full=False)
