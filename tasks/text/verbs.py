"""Common English verbs. With a space before it, every form is one token of GPT-2's."""

_ADD_ED = """
    add allow answer ask attack avoid boil borrow burn call check clean climb collect cook
    count cover cross destroy discuss enjoy enter explain fill finish fix follow help hunt join jump
    kick laugh learn lift listen look mix offer open paint pick play pour pull push reach shout
    start talk touch turn visit wait walk wash watch work
"""
_ADD_D = """
    achieve argue arrive bake believe blame care cause celebrate change chase close compare
    create dance decide describe escape explore hate hope improve include introduce invite joke live
    love measure move prepare produce promise prove provide raise receive reduce refuse remove
    replace save serve share smile solve stare trade use vote wave
"""
_OTHERS = """
    become became becoming, begin began beginning, blow blew blowing, break broke breaking,
    bring brought bringing, build built building, buy bought buying, catch caught catching,
    choose chose choosing, come came coming, dig dug digging, draw drew drawing,
    drink drank drinking, drive drove driving, eat ate eating, fall fell falling,
    feed fed feeding, feel felt feeling, fight fought fighting, find found finding,
    fly flew flying, forget forgot forgetting, give gave giving, grow grew growing,
    hear heard hearing, hide hid hiding, hold held holding, keep kept keeping,
    know knew knowing, lose lost losing, make made making, meet met meeting, pay paid paying,
    ride rode riding, run ran running, sell sold selling, send sent sending,
    shake shook shaking, sing sang singing, sit sat sitting, sleep slept sleeping,
    speak spoke speaking, spend spent spending, stand stood standing, steal stole stealing,
    take took taking, teach taught teaching, tell told telling, think thought thinking,
    throw threw throwing, wear wore wearing, win won winning, write wrote writing
"""

VERBS: tuple[tuple[str, ...], ...] = tuple(
    sorted(
        [
            *((verb, verb + "ed", verb + "ing") for verb in _ADD_ED.split()),
            *((verb, verb + "d", verb[:-1] + "ing") for verb in _ADD_D.split()),
            *(tuple(forms.split()) for forms in _OTHERS.split(",")),
        ]
    )
)
"""Each verb's base form, past and -ing form."""
