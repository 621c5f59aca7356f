"""The template language, piece by piece, against Jinja as transformers sets it up."""

import copy
import random
import unicodedata

import pytest
from template_pair import TemplatePair

VARIABLES = {
    "x": "outer",
    "n": [3, 1, 2],
    "d": {"b": 1, "items": 2, "A": 3, "pop": 4, "_p": 5},
    "rows": [{"k": "b", "v": {"w": 2}}, {"k": "A", "v": {"w": 1}}, {"k": "a", "v": {}}],
    "tree": [{"id": 1, "sub": [{"id": 2, "sub": [{"id": 3}]}]}, {"id": 4}],
}

# One template to a line, which an indented line continues.
RENDERED = r"""
{{ 1 + 2 * 3 ** 2 ~ 4 if false else 2 ** 3 ** 2 }} {{ -n[0] ** 2 }} {{ 1 ~ 2 * 3 }} {{ -n[0]|abs }}
{{ 1 < 2 < 3 }} {{ 3 > 2 > 2 }} {{ not 1 in n }} {{ 4 not in n }} {{ not none is none or 0 or '' }}
{{ 'a' if false }}|{{ ('a' if false) is defined }} {{ 1 if 0 else 2 if 0 else 3 }} {{ 0 and y.z }}
{{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1_000 }} {{ 1_0.5e-3 }} {{ 1E3 }} {{ [[1, 2]].0.1 }} {{ 00 }}
{{ 'a' "b" '\x41\u00e9\U0001F600\101\0\q\'\"\\\a\b\f\v' }} {{ '}}' }}{{ {'a': {'b': 1}} }}
{{ () }} {{ (1,) }} {{ 1, 2 }} {{ [1, 2,] }} {{ {1: 2, 1.0: 3, (1, 'a'): none,} }} {{ [y] }}
{{ d.items() }} {{ d.keys() }} {{ d.values() }} {{ d['items'] }} {{ d.items is callable }}
    {{ d._p }}
{{ d.pop }}|{{ d['pop'] }} {{ n.append is defined }} {{ {}['items']['type'] is defined }}
    {{ x.__class__ }}
{{ d.get('z') }} {{ d.get('z', 1) }} {{ d['get']('b') }} {{ n.index(2) }} {{ n.count(1) }}
    {{ d.copy() }}
{% set f = x.upper %}{{ f() }} {{ none.a }} {{ n[9] }} {{ n[-1] }} {{ n['a'] }} {{ n[none] }}
{{ y }}|{{ y|length }} {{ y|list }} {{ y == z }} {{ 1 in y }} {{ y ~ 1 }} {{ y|default('u') }}
    {{ y|trim }}
{{ y is iterable }} {{ y is sequence }} {{ y is callable }} {{ y|first }} {{ y|last }}
    {{ y|items|list }}
{% for i in n %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}
    {% endfor %}
{% for i in n %}{{ [loop.first, loop.last, loop.length, loop.previtem, loop.nextitem] }}
    {% endfor %}
{% for i in [1, 1, 2] %}{{ loop.cycle('a', 'b') }}{{ loop.changed(i) }}{{ loop|length }}
    {% endfor %}
{% for i in n if i > 1 %}{{ i }}/{{ loop.length }}{% endfor %}{% for i in [] %}
    {% else %}no{% endfor %}
{% for i in n %}{% break %}{% else %}a{% endfor %}{% for i in n %}{% continue %}
    {% else %}b{% endfor %}
{% for i in n %}{% for j in n if j != loop.index %}{{ j }}{% endfor %};{% endfor %}
{% set s = namespace(on=1) %}{% for i in n if s.on %}{{ i }}{% set s.on = 0 %}{% endfor %}
{% set s = namespace(on=1) %}{% for i in n if s.on %}{{ loop.last }}{% set s.on = 0 %}{% endfor %}
{% for t in tree recursive %}{{ t.id }}@{{ loop.depth }}({{ loop(t.sub) }}){% else %}-{% endfor %}
{% for k, (a, b) in [(1, 'xy')] %}{{ k }}{{ b }}{{ a }}{% endfor %}{% for k in d %}{{ k }}
    {% endfor %}
{% for i in 1, 2: %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}
{% for i in n %}{{ x }}{% endfor %}{% set x = 1 %}{{ x }}
{% for i in n %}{% set t %}a{% break %}{% endset %}b{% endfor %}c
{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}{% with a = 5, c = a %}{{ a }}{{ c }}
    {% endwith %}
{% set t | upper | replace('A', x) %}a{% set x = 1 %}{% endset %}{{ t }}
    {% filter title %}a b{% endfilter %}
{% set s = namespace({'a': 1}, b=2) %}{% set s.c %}t{% endset %}{% set s.a = s['b'] %}{{ s }}
    {{ s.z }}
{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}
{% macro m(a, b=a ~ x, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(c=2, a=3) }}
    {{ m(1, y) }}
{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, 3, a=4, z=5) }}{{ m()|length }}
{% macro m(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(0, z=1, *n, y=2, **d,) }}
    {{ m(*y) }}
{{ dict(d, **{x: 1, 'b': 2}) }} {{ range(*n[1:])|list }} {{ n|join(**{'d': x}) }}
    {{ dict(**{'*': n}) }}
{% macro f(i) %}{{ i }}{{ g(i - 1) if i }}{% endmacro %}{% macro g(i) %}{{ f(i) }}{% endmacro %}
    {{ f(40) }}
{% macro m(a) %}<{{ caller(a + 1) }}>{% endmacro %}{% call(v) m(1) %}{{ v }}{{ x }}{% endcall %}
{% macro m() %}{{ i }}{{ z }}{% endmacro %}{% set z = 1 %}{% for i in n %}{{ m() }}{% endfor %}
{% set g = n|select %}{{ g|first }}{{ g|list }}{{ g|list }} {{ 'true' if []|select }} {{ g[0] }}
{{ rows|map(attribute='v.w', default=0)|list }}
    {{ rows|map(attribute='k')|map('upper')|unique|join }}
{{ rows|selectattr('k', 'in', 'ab')|list }} {{ rows|rejectattr('v')|list }}
    {{ n|reject('odd')|list }}
{{ rows|sort(attribute='k') }} {{ rows|sort(true, attribute='k,k') }} {{ rows|join('-', 'k') }}
{{ d|dictsort }} {{ d|dictsort(true) }} {{ d|dictsort(by='value', reverse=true) }}
    {{ n|sum(start=1) }}
{{ rows|max(attribute='k') }} {{ rows|min(attribute='k') }} {{ [[1], [2]]|sum(start=[]) }}
{{ '<' + x|safe + '&"' }} {{ ('<'|safe ~ '<') + '<' }} {{ ('<'|safe|trim|upper)[:1] + "'" }}
    {{ [x|e|e] }}
{{ tree|tojson(indent=2) }} {{ d|tojson(sort_keys=true, separators=(',', ':')) }}
    {{ n|tojson(indent='\t') }}
{{ {1: 2, none: 3, 1.5: (), false: {}}|tojson(indent=0) }} {{ 'é😀\x7f'|tojson(true) }}
    {{ 'inf'|float|tojson }}
{{ '%s %r %5d|%-5s|%05.1f' % (x, x, 1, 'é', -2.25) }}
{{ '%+d %x %e %g %% %.2s' % (3, 255, 1.5, 1e-5, 'éàü') }}
{{ '%(b)s' % d }} {{ '%s'|format(n) }} {{ '%(a)03d'|format(a=4.7) }} {{ '%s' % y }}
{{ '{} {!r} {a}{{}}'.format(1, x, a=n) }}
    {{ '{1:>4}{0:*^6}{1:03d}{2:+.2f}{0:4}'.format('é', 7, 0.125) }}
{{ range(3)|list }} {{ range(5, 0, -2)|list }} {{ range(9)[2::3]|list }} {{ dict([(1, 2)], a=3) }}
{{ strftime_now('%d %b %Y, %A %-d %B %y %H:%M:%S %I%p %j %U %F %z%% é') }}
    {{ strftime_now is defined }}
{{ 'aaa'.replace('a', 'b', 2) }} {{ 'éa'.replace('', '-') }} {{ 'abc'|replace('', 1, 2) }}
    {{ 'ff'|int(base=16) }}
{{ x.startswith(('a', 'o')) }} {{ ', '.join(d) }} {{ 'a\n\nb'|indent('>', true, true) }}
    {{ 3 is in n }}
{{ 2.675|round(2) }} {{ 2.5|round }} {{ 2.1|round(0, 'ceil') }} {{ 25|round(1, 'floor') }}
    {{ 7 is divisibleby 7 }}
{% set s = namespace(t='a' * 2000) %}{% set u = s.t ~ 'u' %}{{ (u ~ 'v')[-3:] }}
    {{ (u ~ 'w')[-3:] }}{{ u[-3:] }}
{% if false %}{{ x|no_such_filter }}{% elif none %}b{% else %}c{% endif %}
"""

RAISED = r"""
{{ y.a }}
{{ y[0] }}
{{ y[1:] }}
{{ y + 1 }}
{{ y() }}
{{ y|tojson }}
{{ y|int }}
{{ n.append(1) }}
{{ d.update({}) }}
{{ d.items|tojson }}
{{ n|select|length }}
{{ n|select|last }}
{{ range(100001) }}
{{ x|no_such_filter }}
{{ x|trim(1, 2) }}
{{ raise_exception('Roles must alternate: é') }}
{{ namespace(_a=1) }}
{% set d.a = 1 %}
{% set a, b = n %}
{% set true = 1 %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}
{% for i in n %}{{ loop(n) }}{% endfor %}
{% for i in n %}{% generation %}{% break %}{% endgeneration %}{% endfor %}
{% for i in none %}{% endfor %}
{% if x %}
{% if x %}{% endfor %}
{% else %}
{% do x %}
{{ x
{{ }}
{{ 'a }}
{{ '\x1' }}
{{ (1] }}
{{ f(a=1, 2) }}
{{ dict(b=1, **d) }}
{{ dict(**n) }}
{{ dict(**{1: 2}) }}
{{ dict(**d, a=1) }}
{{ range(*[1], *[2]) }}
{{ range(*[1], 2) }}
{# a
{% raw %} a
"""

VALUES = [
    *[None, True, False, 0, 1, -7, 3, 2.5, -0.0, 1e16, 1.5e-5],
    *["", " a B\n", "é<'", "12", " -1_0.5e1 ", "a"],
    *[[], [2, 1.5], ["b", "A", "a"], [[1], None], {}, {"a": 1, "B": [None]}],
]
FILTERS = """abs capitalize count default(1,true) dictsort e first float indent indent(2,true) int
items|list join join(1) last length list lower map('string')|list max min replace(1,2) reverse|list
round round(1,'floor') safe select|list sort string sum title tojson tojson(indent=1) trim
unique|list upper"""
TESTS = """boolean callable defined escaped even false float integer iterable lower mapping none
number odd sequence string true undefined upper"""
UNARY = [
    *["a", "[a]", "-a", "+a", "not a", "a.a", "a[::-1]", "'%s|%5r' % (a, a)", "'{}'.format(a)"],
    *[f"a|{name}" for name in FILTERS.split()],
    *[f"a is {name}" for name in TESTS.split()],
]
BINARY = [
    *[f"a {sign} b" for sign in ["+", "-", "/", "//", "%", "**", "~", "==", "!=", "<", ">="]],
    *["a * b", "a in b", "a and b", "a or b", "a[b]", "a[b:]", "a is sameas b", "a.get(b)"],
]

TEXTS = [
    "",
    "a",
    " a  é\u3000b\x1c",
    "éaéaaé",
    "a\r\nb\n\n\x0bc\u2028",
    "ΟΔΟΣ Σ aΣ'b",
    "it's x-ray (ßa",
]
SEARCHES = ["find", "rfind", "index", "rindex", "count", "startswith", "endswith"]
CUTS = ["split", "rsplit", "partition", "rpartition", "strip", "lstrip", "rstrip", "removeprefix"]
CASES = ["upper", "lower", "title", "capitalize"]
CLASSES = ["isspace", "isalpha", "isalnum", "isdecimal", "islower", "isupper"]


@pytest.fixture(scope="module")
def pair(build_dir):
    with TemplatePair(build_dir) as both:
        yield both


@pytest.mark.parametrize("source", RENDERED.replace("\n    ", " ").strip().splitlines())
def test_renders(pair, source):
    assert pair.compare(source, [VARIABLES]) == 1


@pytest.mark.parametrize("source", RAISED.strip().splitlines())
def test_raises(pair, source):
    assert pair.compare(source, [VARIABLES]) == 0


@pytest.mark.parametrize("expression", UNARY)
def test_every_kind_of_operand(pair, expression):
    cases = [{}, *({"a": a} for a in VALUES)]
    assert pair.compare(f"{{{{ {expression} }}}}", cases, may_refuse=True) >= 2


@pytest.mark.parametrize("expression", BINARY)
def test_every_pair_of_operands(pair, expression):
    firsts, seconds = ([{}, *({name: value} for value in VALUES)] for name in "ab")
    # The engine gets its variables as JSON, where no two are the same object.
    cases = [first | copy.deepcopy(second) for first in firsts for second in seconds]
    assert pair.compare(f"{{{{ {expression} }}}}", cases, may_refuse=True) >= 20


RUNAWAYS = {
    "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}": "steps",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}": "2000 levels",
    "{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}": "2000 levels",
    "{% set s = namespace(a=0) %}{% for i in range(9999) %}{% set s.a = [s.a] %}{% endfor %}"
    "{{ s.a|tojson }}": "2000 levels",
    "{{ 'a' * 10 ** 8 }}": "64 MiB",
    "{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}": "64 MiB",
    "{{ [0] * 10 ** 9 }}": "512 MiB",
    "{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}": "200 levels",
    "{{ 1" + " + 1" * 9999 + " }}": "200 levels",
    "{% if 1 %}" * 9999: "200 levels",
    "a" * (2**20 + 1): "1 MiB",
}


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source[:40])
def test_stated_limits(pair, source):
    [result] = pair.render(source, [{}])
    assert RUNAWAYS[source] in result["error"]


def test_string_methods(pair):
    bounds = [None, -9, -2, 0, 1, 3, 6, 9]
    plain = [{"a": a, "b": b} for a in TEXTS for b in ["", "a", "aa", "é", " b", None]]
    bounded = [{**case, "i": i, "j": j} for case in plain for i in bounds for j in bounds[::2]]
    counted = [{**case, "i": i} for case in plain for i in (-1, 0, 1, 2)]
    for method in SEARCHES:
        assert pair.compare(f"{{{{ a.{method}(b, i, j) }}}}", bounded)
    for method in [*SEARCHES, *CUTS, "removesuffix", "join"]:
        assert pair.compare(f"{{{{ a.{method}(b) }}}}", [c for c in plain if c["b"] is not None])
    for call in ["split(b, i)", "rsplit(b, i)", "replace(b, '中', i)", "splitlines(i)", "strip()"]:
        assert pair.compare(f"{{{{ a.{call} }}}}", counted)
    for call in [*(f"a.{name}()" for name in [*CASES, *CLASSES, "isdigit"]), "a|title", "a|indent"]:
        assert pair.compare(f"{{{{ {call} }}}}", plain)


def test_slices(pair):
    bounds = [None, -20, -3, -1, 0, 1, 2, 9, 20]
    cases = [{"i": i, "j": j, "k": k} for i in bounds for j in bounds for k in bounds]
    assert pair.compare("{{ 'aé中😀0123456789z'[i:j:k] }} {{ [1, 2, 3, 4][i:j:k] }}", cases)


def test_characters(pair):
    """Every character that has a case, is a space or is in the first blocks, and some others."""
    characters = [
        character
        for code, character in enumerate(map(chr, range(0x20000)))
        if unicodedata.category(character) != "Cs"
        and (
            code < 0x800
            or code % 97 == 0
            or character.isspace()
            or (character + "a").istitle()
            or character.islower()
        )
    ]
    calls = ", ".join(f"c.{name}()" for name in [*CASES, *CLASSES])
    source = f"{{{{ [c, c|tojson, c|tojson(true), ('aΣ' ~ c).lower(), {calls}] }}}}"
    assert pair.compare(source, [{"c": c} for c in characters]) == len(characters)


def test_floats(pair):
    rng = random.Random(0)
    numbers = [rng.uniform(-1, 1) * 10.0 ** rng.randrange(-20, 22) for _ in range(500)]
    numbers += [10.0**power for power in range(-8, 24)] + [5e-324, 1.7976931348623157e308]
    source = "{{ [a, a|tojson, a % 0.3, a // 7, a // -3, a|round(3), '%.3f %g' % (a, a)] }} {{ a }}"
    assert pair.compare(source, [{"a": a} for a in numbers]) == len(numbers)


def test_white_space(pair):
    rng = random.Random(0)

    def gap():
        return "".join(
            rng.choices(["\n", "\r\n", "\r", " ", "\t", "\xa0", "a"], k=rng.randrange(4))
        )

    def tag(opener, inside, closer, signs=("", "", "-", "+")):
        return opener + rng.choice(["", "", "-", "+"]) + inside + rng.choice(signs) + closer + gap()

    pieces = [
        lambda: tag("{{", " 1 ", "}}", ["", "-"]),
        lambda: tag("{#", " {{ ", "#}"),
        lambda: tag("{%", " if 1 ", "%}") + tag("{%", "endif", "%}"),
        lambda: tag("{%", " raw ", "%}", ["", "-"]) + "{% x" + gap() + tag("{%", " endraw ", "%}"),
    ]
    for _ in range(400):
        assert pair.compare(gap() + "".join(piece() for piece in rng.choices(pieces, k=3)), [{}])


def test_scopes(pair):
    """Random nests of blocks that set and print two names, one of which the caller gives."""
    rng = random.Random(0)
    blocks = [
        "{% if NAME %}BODY{% else %}BODY{% endif %}",
        "{% for i in [1, 2] %}BODY{% endfor %}",
        "{% for NAME in [3, 4] if NAME != 3 %}BODY{% else %}BODY{% endfor %}",
        "{% with NAME = NAME %}BODY{% endwith %}",
        "{% set NAME %}BODY{% endset %}",
        "{% generation %}BODY{% endgeneration %}",
        "{% macro mDEPTH(NAME=7) %}BODY{% endmacro %}BODY{{ mDEPTH() }}",
    ]

    def body(depth):
        return "".join(statement(depth) for _ in range(rng.randrange(1, 4)))

    def statement(depth):
        simple = ["<{{ NAME }}>", "<{{ NAME }}>", "{% set NAME = NAME ~ 1 %}", "{% set NAME = 0 %}"]
        text = rng.choice(blocks if depth and rng.random() < 0.5 else simple)
        while "NAME" in text:
            text = text.replace("NAME", rng.choice("xy"), 1)
        first, *rest = text.replace("DEPTH", str(depth)).split("BODY")
        return first + "".join(body(depth - 1) + part for part in rest)

    for _ in range(300):
        assert pair.compare(body(3), [{"x": "x"}])
