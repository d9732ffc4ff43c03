import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance


def test_no_generated_request_gets_a_server_error(service):
    schema = schemathesis.openapi.from_url(f"{service.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == 35
    checks = [schemathesis.checks.not_a_server_error, status_code_conformance, response_schema_conformance]
    for operation in operations:
        cases = operation.as_strategy()
        if operation.method.upper() != "GET" or "{" in operation.path:
            cases |= operation.as_strategy(GenerationMode.NEGATIVE)

        @settings(
            max_examples=20,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(cases)
        def send_generated_request(case):
            if isinstance(case.query, dict) and "url" in case.query:  # Confine generated URLs to the mock server.
                case.query["url"] = f"{service.mock_server.url}/photos/{case.query['url']}"
            case.call_and_validate(headers={"Authorization": f"Bearer {service.token}"}, checks=checks, timeout=300)

        send_generated_request()
