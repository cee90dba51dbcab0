"""Adds a tool call and its result to the facts."""

import re
from itertools import islice

from compactd.history.injected_text import strip_tagged_regions
from compactd.history.messages import Json
from compactd.history.secrets import redact_json
from compactd.history.text import extract_readable_text
from compactd.record.extract import command_results, shell_commands, user_answers
from compactd.record.extract.actions import is_commit
from compactd.record.extract.file_changes import (
    add_file_change,
    format_path,
    get_file_name,
    is_documentation_file,
)
from compactd.record.extract.json_fields import (
    MAX_ARGUMENTS,
    MAX_FIELD_CHARS,
    add_json_values,
    format_tool_call,
)
from compactd.record.extract.parsed_calls import DELETE_VERBS, ERROR_PREFIX, ToolCall, parse_tool_calls
from compactd.record.extract.plans import update_plan
from compactd.record.layout import DECLINED_PREFIX
from compactd.record.models.facts import (
    Action,
    CallOutcome,
    CallPurpose,
    ConversationFacts,
    DialogueMessage,
    FileEdit,
    ReadOnlyCall,
)
from compactd.record.text.redaction import redact_excerpt, redact_head_and_tail, redact_line
from compactd.record.text.sentences import truncate_line, truncate_text_middle

_PATCH_FILE_HEADER = re.compile(
    r"\n(?:\*\*\* (Update|Add|Delete) File: |\*\*\* Move to: |\+\+\+ b/)([^\n]{1,300})"
)

# The number of characters that are parsed at the start, or at each end, of a long text.
_PATCH_HEAD_CHARS = 200
_COMMAND_END_CHARS = 500
_OUTPUT_END_CHARS = 1500
_EXTENDED_END_CHARS = 20_000

_MAX_NAME_CHARS = 80
_MAX_BRANCH_CHARS = 100
_MAX_LABEL_CHARS = 120
_MAX_PATH_CHARS = 300
_MAX_COMMAND_CHARS = 4000
_MAX_OUTPUT_CHARS = 100_000
_MAX_LIST_ITEMS = 20
_MAX_LOOKBACK_ACTIONS = 50


def add_tool_call(
    facts: ConversationFacts, name: str, arguments: object, output: str | None, is_error: bool
) -> None:
    """Add one call to `facts`. `output` is `None` if the call has no result."""
    for call in parse_tool_calls(name, arguments, output, is_error):
        _CallRecorder(facts, call).update_facts()


def _collect_argument_objects(arguments: Json) -> list[Json]:
    """Return `arguments` and the objects in its list values."""
    list_items = (
        item for value in arguments.values() if isinstance(value, list) for item in value[:_MAX_LIST_ITEMS]
    )
    return [item for item in (arguments, *list_items) if isinstance(item, dict)]


class _CallRecorder:
    """Adds one `call` to `facts`. `outcome` starts as the call's, and is refined by its output."""

    def __init__(self, facts: ConversationFacts, call: ToolCall) -> None:
        self.facts = facts
        self.call = call
        self.outcome = call.outcome

    def update_facts(self) -> None:
        self.facts.tools.call_count += 1
        previous_action_count = len(self.facts.tools.actions)
        if not (self._add_user_answer() or self._add_patch()):
            self._dispatch_tool_call()
        self.facts.tools.recent_events.extend(self.facts.tools.actions[previous_action_count:])

    def _dispatch_tool_call(self) -> None:
        is_accepted = self.outcome in (CallOutcome.DONE, CallOutcome.UNANSWERED)
        if self.call.command:
            self._add_shell_command()
        elif is_accepted and update_plan(
            self.facts.plan, self.call.name, self.call.arguments, self.call.output
        ):
            self.facts.plan.user_messages_since_update = 0
            self.facts.plan.update_call = self.facts.tools.call_count
            self._replace_plan_text()
        elif self.call.path:
            self._add_file_call()
        elif self.call.is_search:
            self._add_read_only_call("")
        elif not self._apply_job_poll():
            self._add_generic_call()

    def _replace_plan_text(self) -> None:
        """Replace the stored plan text with `arguments["plan"]`, and remove this tool's earlier actions."""
        if isinstance(plan := self.call.arguments.get("plan"), str):
            facts = self.facts
            source = f"{self.call.name} was given"
            facts.tools.texts.pop(facts.plan.text_key, None)
            facts.plan.text_key = source, plan
            self._add_tool_text("was given", plan)
            facts.tools.actions[-_MAX_LOOKBACK_ACTIONS:] = [
                action
                for action in facts.tools.actions[-_MAX_LOOKBACK_ACTIONS:]
                if not action.text.startswith(f"{self.call.name}(")
            ]

    def _apply_job_poll(self) -> bool:
        """Update the outcome of the background command that this call polls. Return whether one matched."""
        if self.outcome is not CallOutcome.DONE:
            return False
        job_details = {
            f"still running as job {value}"
            for key, value in self.call.arguments.items()
            if key.endswith("id")
        }
        actions = self.facts.tools.actions
        for index in range(max(len(actions) - _MAX_LOOKBACK_ACTIONS, 0), len(actions)):
            action = actions[index]
            if action.detail in job_details and action.text[0] == "`":
                outcome, detail = command_results.parse_command_outcome(
                    action.text[1:-1], redact_head_and_tail(self.call.output, _OUTPUT_END_CHARS), None
                )
                if outcome is not CallOutcome.UNANSWERED:
                    action.outcome = outcome
                    action.detail = detail
                    action.is_open_error = outcome is CallOutcome.FAILED
                    # Concurrent checks are ordered by completion time.
                    actions.append(actions.pop(index))
                return True
        return False

    def _add_user_answer(self) -> bool:
        """Add the user input from a declined call or a question. Return whether the call is a question."""
        is_declined = self.outcome is CallOutcome.DECLINED
        has_question_verbs = self.call.verbs & {"ask", "request"} and self.call.verbs & {
            "user",
            "human",
            "followup",
        }
        is_question = (
            bool(has_question_verbs or self.call.verbs == {"question"}) and self.outcome is CallOutcome.DONE
        )
        has_failed = self.outcome is CallOutcome.FAILED and bool(self.call.command or self.call.path)
        if not (
            is_declined or is_question or (has_failed and user_answers.is_user_feedback(self.call.output))
        ):
            return False
        labeled_answer = user_answers.find_labeled_answer(self.call.output)
        answer = labeled_answer
        if labeled_answer is None and not is_declined:
            answer = user_answers.parse_plain_answer(self.call.output)
        if answer:
            command = shell_commands.format_command(
                redact_head_and_tail(shell_commands.strip_heredocs(self.call.command), _COMMAND_END_CHARS)
            )
            questions = (
                extract_readable_text(item.get("question"))
                for item in _collect_argument_objects(self.call.arguments)
                if not labeled_answer
            )
            target = redact_line(self.call.path or command or " ".join(questions), _MAX_LABEL_CHARS)
            subject = f"{self.call.name}({target})" if target else self.call.name
            self.facts.tools.user_answers.append(
                f"{subject} {'was declined' if is_declined else 'returned'}: {answer}"
            )
            if is_declined and self.facts.dialogue:
                # Without this marker, the text before the call would imply that it was executed.
                marker = f"{DECLINED_PREFIX}{truncate_line(answer, _MAX_LABEL_CHARS)}]"
                self.facts.add_message(DialogueMessage(False, marker, is_intermediate=True))
            self.facts.tools.last_answer_index = len(self.facts.dialogue)
        return is_question

    def _add_tool_text(self, verb: str, text: object) -> None:
        if isinstance(text, str) and len(text) > MAX_FIELD_CHARS:
            self.facts.tools.add_text(f"{self.call.name} {verb}", text)

    def _add_file_change(self, path: str, status: str = "", new_text: str = "", old_text: str = "") -> None:
        path = add_file_change(self.facts, format_path(path), self.outcome, status, new_text, old_text)
        if path and is_documentation_file(path) and not old_text:
            self._add_tool_text(f"put in {get_file_name(path)}", new_text)

    def _add_patch(self) -> bool:
        """Add the file changes of a patch in `arguments` to `facts`. Return whether a patch was found."""
        texts = (
            value for value in (self.call.command, *self.call.arguments.values()) if isinstance(value, str)
        )
        patches = (
            text
            for text in texts
            if "patch" in self.call.verbs or "*** Begin Patch" in text[:_PATCH_HEAD_CHARS]
        )
        _, *parts = _PATCH_FILE_HEADER.split("\n" + "\n".join(dict.fromkeys(patches)))
        if self.call.path or not parts:
            return False
        if command_results.has_patch_failure(self.call.output):
            self.outcome = CallOutcome.FAILED
        for verb, path, lines in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            added, removed = ("\n".join(re.findall(rf"\n{sign}(.*)", lines)) for sign in (r"\+", "[- ]"))
            self._add_file_change(path, "deleted" if verb == "Delete" else "", added, removed)
            if self.outcome is CallOutcome.DONE and verb == "Update":
                edit = FileEdit(path, "\n".join(re.findall(r"\n[+ ](.*)", lines)), removed)
                self._add_action(f"{self.call.name}({format_path(path)})", CallPurpose.READ_ONLY).edit = edit
        if self.outcome is not CallOutcome.DONE:
            self._add_action(f"{self.call.name}({redact_line(parts[1], _MAX_PATH_CHARS)})", CallPurpose.OTHER)
        return True

    def _add_file_call(self) -> None:
        if self.call.is_file_change:
            fields = [
                pair
                for part in _collect_argument_objects(self.call.content_arguments)
                for pair in part.items()
                if isinstance(pair[1], str)
            ]
            old_text = "\n".join(text for key, text in fields if key.startswith("old"))
            new_text = "\n".join(text for key, text in fields if not key.startswith("old"))
            status = "deleted" if self.call.verbs & DELETE_VERBS else ""
            self._add_file_change(self.call.path, status, new_text, old_text)
            action = self._add_action(
                f"{self.call.name}({format_path(self.call.path)})", CallPurpose.READ_ONLY
            )
            action.edit = FileEdit(self.call.path, new_text, old_text)
            return
        self._add_read_only_call("")
        if (
            self.outcome is CallOutcome.DONE
            and "." in self.call.path.rpartition("/")[2]
            and not self.call.is_search
        ):
            self._mark_file_read(self.call.path)

    def _add_read_only_call(self, command: str) -> None:
        call = ReadOnlyCall(
            self.call.name,
            self.call.arguments,
            self.call.path,
            command,
            self.outcome,
            self.call.output,
            self.call.is_search,
        )
        self.facts.tools.recent_events.append(call)

    def _mark_file_read(self, path: str) -> None:
        path = format_path(path)
        self.facts.files.definitions[path] = self.facts.files.definitions.pop(path, [])

    def _add_shell_command(self) -> None:
        """Add the action or read-only call for the command, and its effects on files and the branch."""
        tools, files = self.facts.tools, self.facts.files
        command = shell_commands.strip_heredocs(truncate_text_middle(self.call.command, _EXTENDED_END_CHARS))
        command = command[:_MAX_COMMAND_CHARS]
        purpose = shell_commands.classify_command(command)
        outcome = self.outcome
        detail = ""
        has_failed = outcome is CallOutcome.FAILED
        if purpose is CallPurpose.READ_ONLY:
            has_failed |= bool(command_results.parse_exit_code(self.call.output))
            if not has_failed:
                for path in shell_commands.find_read_files(command):
                    self._mark_file_read(path)
        elif outcome in (CallOutcome.DONE, CallOutcome.FAILED):
            outcome, detail = self._parse_command_outcome(command, has_failed)
            has_failed = outcome is CallOutcome.FAILED
            # A command that failed may still have changed files.
            self.outcome = CallOutcome.DONE

        changed_files = {}
        if "git init" in command and any(map(is_commit, tools.actions)):
            detail = f"in another repository: {detail}"
        else:
            changed_files = shell_commands.find_changed_files(command, has_failed, self.call.output)
            if "git " in command and not has_failed:
                branch = redact_line(
                    command_results.parse_branch(command, self.call.output), _MAX_BRANCH_CHARS
                )
                files.branch = branch or files.branch
        for path, status in changed_files.items():
            self._add_file_change(path, status)

        if purpose is not CallPurpose.READ_ONLY:
            has_commit_output = command_results.COMMIT_LINE.match(detail) is not None
            text = shell_commands.format_command(
                redact_head_and_tail(command, _MAX_COMMAND_CHARS), has_commit_output
            )
            action = Action(f"`{text}`", outcome, purpose, detail, tools.call_count, is_open_error=has_failed)
            tools.actions.append(action)
            if is_commit(action):
                files.uncommitted_paths.clear()
        elif changed_files:
            text = shell_commands.format_command(redact_head_and_tail(command, _COMMAND_END_CHARS))
            self._add_action(f"`{text}`", purpose)
        else:
            self._add_read_only_call(command)

    def _parse_command_outcome(self, command: str, has_failed: bool) -> tuple[CallOutcome, str]:
        """Return the outcome of `command` and the output line that reports it."""
        # A missing `is_error` field only implies success if other results have that field.
        is_error = has_failed if has_failed or self.facts.tools.has_error_flags else None
        output_ends = redact_head_and_tail(self.call.output, _OUTPUT_END_CHARS)
        outcome, detail = command_results.parse_command_outcome(command, output_ends, is_error)
        is_truncated = len(self.call.output) > 2 * _OUTPUT_END_CHARS
        if outcome is CallOutcome.FAILED and is_truncated and command_results.is_generic_failure(detail):
            # The ends of the output do not contain the cause, so parse more of it.
            output_ends = redact_head_and_tail(self.call.output, _EXTENDED_END_CHARS)
            detail = command_results.format_failure_report(command_results.strip_output_wrappers(output_ends))
        return outcome, detail

    def _add_generic_call(self) -> None:
        text = format_tool_call(self.call.name, self.call.arguments, MAX_ARGUMENTS)
        # A call with only integer arguments, such as a job poll, is not a change.
        has_text_arguments = any(
            value and not isinstance(value, int) for value in self.call.arguments.values()
        )
        is_change = has_text_arguments and "prompt" not in self.call.arguments and not self.call.is_read_only
        action = self._add_action(text, CallPurpose.CHANGE if is_change else CallPurpose.READ_ONLY)
        if self.outcome is not CallOutcome.DONE:
            return
        if is_change:
            texts = {
                key: value
                for key, value in islice(self.call.arguments.items(), MAX_ARGUMENTS)
                if isinstance(value, str)
            }
            for value in redact_json(texts).values():
                self._add_tool_text("was given", value)
        output = command_results.strip_output_wrappers(
            strip_tagged_regions(self.call.output[:_MAX_OUTPUT_CHARS])
        )
        if json_summary := add_json_values(self.facts.tools, text, output):
            action.detail, output = json_summary
        elif len(output) <= MAX_FIELD_CHARS or "prompt" not in self.call.arguments:
            # A subagent's long report is added as tool text only.
            action.detail = redact_excerpt(output, MAX_FIELD_CHARS)
            if len(output) <= MAX_FIELD_CHARS and ERROR_PREFIX.match(output):
                action.outcome = CallOutcome.RAN
        if len(output) > MAX_FIELD_CHARS:
            has_arguments = text[-2] != "("
            is_valid_label = has_arguments and len(text) < _MAX_NAME_CHARS and ": " not in text
            source = text if is_valid_label else self.call.name
            self.facts.tools.add_text(f"{source} returned", output)

    def _add_action(self, text: str, purpose: CallPurpose) -> Action:
        has_failed = self.outcome is CallOutcome.FAILED
        detail = ""
        if has_failed:
            output = command_results.strip_output_wrappers(
                redact_head_and_tail(self.call.output, _OUTPUT_END_CHARS)
            )
            detail = command_results.find_error_line(output)
        action = Action(text, self.outcome, purpose, detail, self.facts.tools.call_count, has_failed)
        self.facts.tools.actions.append(action)
        return action
