"""Words that start a target off when it writes its own prompts. `{name}` is one of `FILLERS`."""


def _list(text: str) -> list[str]:
    return [item.strip() for item in text.replace("\n", "|").split("|") if item.strip()]


FILLERS = {
    "topic": _list("""
        astronomy|black holes|the solar system|volcanoes|earthquakes|ocean currents|climate change
        renewable energy|nuclear power|electric cars|railways|aviation|bridges|architecture|farming
        genetics|evolution|vaccines|the human heart|the brain|sleep|nutrition|hospitals|cancer
        mental health|chemistry|quantum physics|electricity|statistics|geometry|probability|algebra
        machine learning|computer security|the internet|smartphones|video games|social media|robots
        Rome|ancient Egypt|medieval Europe|the Renaissance|the French Revolution|World War II
        the Cold War|the American Civil War|the British monarchy|Chinese dynasties|Indian history
        the constitution|elections|the supreme court|immigration|taxes|international trade|inflation
        the stock market|banking|small businesses|marketing|job interviews|remote work|housing|crime
        the police|prisons|the army|diplomacy|the European Union|religion|the Bible|mythology|ethics
        philosophy|psychology|languages|schools|universities|parenting|friendship|weddings|poverty
        novels|poetry|Shakespeare|painting|photography|theatre|musicals|Hollywood films|cartoons
        television series|famous actors|pop songs|rock bands|jazz|classical music|awards|fashion
        football|basketball|baseball|cricket|tennis|golf|boxing|motor racing|the Olympics|chess
        cooking|baking|coffee|restaurants|gardening|hiking|holidays|islands|rivers|mountains|deserts
        national parks|capital cities|the weather|dogs|cats|birds|whales|insects|forests|dinosaurs
        inventions|explorers|space travel|recycling|charities|newspapers|shopping|exercise|flags
    """),
    "place": _list("""
        London|New York|Paris|Berlin|Tokyo|Sydney|Toronto|Chicago|Texas|California|Florida|Scotland
        Manchester|Madrid|Rome|Moscow|Beijing|Delhi|Cairo|Nairobi|Brazil|Mexico|Washington|Ireland
        Norway|Turkey|Nigeria|South Africa|Thailand|Vienna|Ohio|Seattle|Wales|Argentina|Korea|Iran
    """),
    "name": _list("""
        Anna|Ben|Carlos|Dana|Emily|Farid|Grace|Henry|Ivy|James|Kim|Liam|Maria|Noah|Olga|Peter|Quinn
        Rosa|Sam|Tom|Uma|Victor|Wendy|Yusuf|Zoe|John|Mary|Lisa|Mark|Sarah|Priya|Chen|Mrs. Lee
    """),
    "role": _list("""
        teacher|doctor|lawyer|detective|pirate|historian|engineer|chef|travel guide|coach|scientist
        poet|journalist|salesperson|child|comedian|translator|therapist|astronaut|medieval knight
    """),
    "form": _list("""
        a short story|a poem|an email|a letter|a blog post|an essay|a speech|a dialogue|a review
        a headline|an advertisement|a lesson plan|an outline|a paragraph|a song|a report|a list
    """),
    "things": _list("""
        apples|books|tickets|marbles|cookies|pencils|eggs|chairs|stickers|bottles|shirts|flowers
        cars|coins|pizzas|boxes|toys|students|cakes|pages|trees|cards|sandwiches|balloons|chickens
    """),
    "code": _list("Python|Python|Python|JavaScript|Java|C++|SQL|Rust|Go|Bash|HTML"),
    "asks": _list("Who|Who|What|What|When|When did|Where|Which|How many|Why|Who was|Where is"),
    "number": [str(n) for n in (*range(2, 31), *range(2, 13), *range(35, 101, 5), 120, 250, 600)],
}

REQUESTS = _list("""
    I am interested in {topic}.|I have a question about {topic}.|Write {form} about {topic}
    Can you help me write {form}|Compose {form} on {topic} that|Explain|Describe|Compare|Suppose
    Explain how {topic}|Imagine you are a {role}.|Pretend to be a {role} who|As a {role}, how
    What are the|How can I|Why do|Give me {number} ideas for|I am planning a trip to {place}
    Rewrite the following sentence|Here is a riddle:|Here is a logic puzzle. {name}|If all
    Classify the following|Extract the|What is the role of {topic} in|Discuss {topic}
""")
"""How a user might begin. The target finishes the turn."""

PROGRAMS = _list("""
    Write a {code} function that|Write a {code} program to|How do I use {code} to|Implement
    Find the bug in this {code} code:|Given an array of
""")

SUMS = _list("""
    {name} has {number} {things}|{name} buys {number} {things}|A shop sells {things} for $
    {name} earns ${number}|There are {number} {things}|{name} and {name} share|{name} spends
    {name} drives {number} miles|Every day, {name}|{name} wants to buy|{name} is {number} years
    A farmer has {number}|A class of {number}|It takes {name} {number} minutes|{name} makes {number}
""")

QUIZ = "Quiz questions about {topic}:\n\n1. {asks}"

ARTICLES = _list("""
    {place} -- Officials|{place} -- A|News from {place}:|Police in {place}|A {role} from {place}
    A {number}-year-old|A new study of {topic}|News about {topic}: On Monday,|The {place} manager
    The former|The president of|A court in {place} heard|Fans of {topic}|A mother of|Sports news:
""")

ENTRIES = _list("""
    Encyclopedia of {topic}. The|The history of {topic}|{place} is|Famous people in {topic}:
    From the encyclopedia entry on {topic}: In|The film|The song|The series|The Battle of
    Born in {place},|A guide to {topic}.|Once, in {place}, {name}|The 19|The 20
""")

LANGUAGES = {
    "German": _list("""
        Die Regierung hat|Der Bürgermeister sagte, dass|Am Wochenende wurde|Nach Angaben der Polizei
        Viele Menschen in der Stadt|Das Unternehmen will|Es ist nicht|Wir haben|Im vergangenen Jahr
        Auch die Kinder|Bei der Wahl|Ich glaube, dass|In {place} gibt es|Seit {number} Jahren
    """),
    "French": _list("Le gouvernement a|Il y a {number} ans,|Nous avons|La ville de|Selon les"),
    "Spanish": _list("El gobierno ha|Hace {number} años,|Los estudiantes|La ciudad de|Según el"),
}

TRANSLATIONS = [
    "Translate this {language} sentence into English: {text}",
    "Translate from {language} to English.\n\n{text}",
    "Translate to English: {text}",
    "What does this {language} text mean? {text}",
]

READINGS = [
    "Summarize the following article.\n\n{text}",
    "Write a short summary of this: {text}",
    "Give the main points of this text:\n{text}",
    "{text}\n\nSummarize the text above in a few sentences.",
    "Please summarize. {text}",
    "List the people, places and numbers in this passage.\n\n{text}",
    "Rewrite this so that it is clearer:\n\n{text}",
]

LOOKUPS = [
    "{text}\n\n{question}",
    "{text}\n{question}",
    "Answer from the passages below.\n\n{text}\n\nQuestion: {question}",
    "{question}\n\nUse this context:\n{text}",
]
