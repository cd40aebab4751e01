"""Labelled secrets in each syntax, and the code and prose that only resemble them."""

import json

import pytest

from turnspan._text.redact import MASK, Redactor

redact = Redactor(["secrets"])


def texts(block):
    """One text for each line, with ¶ for a line break."""
    return [line.replace("¶", "\n") for line in block.strip().splitlines()]


# A secret stands at §. Here its place is clear enough for any secret, even plain words.
ANY_SECRET = texts(r"""
HOST=db¶DB_PASSWORD=§¶PORT=1
export SMTP_PASS='§' && ./send
environment:¶  - MYSQL_ROOT_PASSWORD=§¶  - TZ=UTC
ENV ADMIN_PASSWORD="§"
$env:API_KEY = "§"
Server=db;User Id=sa;Password=§;Encrypt=true
Driver={ODBC};Uid=sa;Pwd=§;
host=db password='§' dbname=shop
sshpass -p '§' ssh a@b
sqlcmd -S db -U sa -P "§" -Q go
curl -sSu 'ada:§' localhost
tool --client-secret "§" --verbose
mail:¶  password: §¶  port: 25
mail:¶  password: "§" # rotate
mail:¶  password: >-¶    §¶  port: 25
env:¶  - name: DB_PASSWORD¶    value: §¶  - name: B¶    value: b
env:¶  - name: DB_PASSWORD¶    value: '§'
<db><ns:Password Type="text">§</ns:Password></db>
<password>¶  §¶</password>
<secret><![CDATA[§]]></secret>
<Resource user="a" password="§" />
<add key="Smtp:Password" value="§"/>
<add value="§" key="ApiKey"/>
<entry key="db.password">§</entry>
<name>db.password</name>¶<value>§</value>
<key>APIKey</key>¶<string>§</string>
{"ParameterKey": "DBPassword", "ParameterValue": "§"}
{"value": "§", "name": "API_KEY"}
{"db": {"user": "a", "password": "§"}}
[sendemail]¶	smtpPass = §¶	smtpUser = a
ConvertTo-SecureString "§" -AsPlainText -Force
[client]¶password = §¶port = 1
spring.datasource.password=§¶a=b
variable "db_password" {¶  type = string¶  default = "§"¶}
ALTER ROLE a WITH ENCRYPTED PASSWORD '§';
CREATE USER 'a'@'%' IDENTIFIED BY '§';
CREATE USER a IDENTIFIED WITH mysql_native_password BY '§';
INSERT INTO users (name, password, age) VALUES ('a', '§', 3);
UPDATE users SET password = '§' WHERE id = 1
const API_KEY: &str = "§";
var password string = "§"
char password[] = "§";
#define WIFI_PASSWORD "§"
Dim password As String = "§"
password: Optional[str] = "§"
secret := []byte("§")
$config['password'] = '§';
:password => '§',
source.setPassword("§");
builder().username("a").password("§").build()
props.put("db.password", "§");
os.environ.get("SECRET_KEY", default="§")
process.env.JWT_SECRET || '§'
ENV.fetch("DB_PASSWORD") { "§" }
password: ${DB_PASSWORD:-§}
get(url, auth=("ada", "§"))
HTTPBasicAuth("ada", "§")
run(["mysqldump", "--password", "§"])
if password == "§":
public string ClientSecret { get; set; } = @"§";
const accessToken =¶  `§`;
$cfg['controlpass'] = '§';
{"user": "ada", "token": "§"}
got {'auth': '§', 'n': 1}
""")
# Here the secret is one word.
ONE_WORD = texts(r"""
DBPASS=§
SESSION_SECRET_NEXT=§
ENV REDIS_PASSWORD §
docker run -e POSTGRES_PASSWORD=§ -d postgres
jdbc:mysql://db/shop?user=a&password=§&ssl=true
jdbc:sqlserver://db;user=a;password=§;a=b
jdbc:oracle:thin:scott/§@db:1521/x
amqp://app:§@mq/shop
app:§@tcp(db)/shop
host=db password=§ dbname=shop
mysql -u root -p§ shop
redis-cli -h db -a § ping
docker login -u a -p § registry.example
keytool -list -storepass § -v
openssl rsa -passin pass:§ -in a
java -Ddb.password=§ -jar a.jar
kubectl create secret generic a --from-literal=password=§
aws configure set aws_secret_access_key §
machine a.example¶  login ada¶  password §
requirepass §
//registry.example/:_authToken=§
passwords:¶  - §¶  - §¶port: 1
smtp:¶  pass: §
secret:¶  §¶port: 1
INFO login user=ada password=§ ok=true
The password for ada is § until Monday.
user,password,role¶ada,§,admin¶bob,§,guest
| user | password |¶|---|---|¶| ada | § |
<credential-reference clear-text="§"/>
DBPassword:¶  Type: String¶  Default: §
mount -t cifs //a/b /mnt -o username=a,password=§,vers=3
user%5Bname%5D=a&user%5Bpassword%5D=§&b=c
signtool sign /p § a.exe
loader -u ada -p § --all
htpasswd -b users ada §
echo "§" | docker login -u a --password-stdin
db.example:5432:shop:ada:§
parser.add_argument("--password", type=str, default="§")
smtp.login("ada@example.com", "§")
""")
# Here the label says little, so the secret must look drawn at random.
RANDOM_ONLY = texts(r"""
MAPS_KEY=§
secrets:¶  system:¶    - §
https://a.example/blob?sp=r&sig=§
https://§@git.example/a.git
Endpoint=sb://a/;SharedAccessKeyName=b;SharedAccessKey=§
vault login --token §
{"auth": {"status": "approved", "key": "§"}}
{"auths": {"registry.example": {"auth": "§"}}}
req.Header.Set("X-Auth-Token", "§")
token = cached or "§"
""")
NO_SECRET = texts(r"""
def login(user, password=None):
    connect(user=user, password=password)
    self.password = password
    password = candidate
token = get_token()
token = tokens[i + 1]
token = "identifier"
    api_key: str | None
    api_key: SecretStr
    password: z.string().min(8),
    password: req.body.password,
def detach(token: Token[Context]) -> None:
client.create(max_tokens=1024, api_key=key)
    password: The password to sign in with.
    :param password: password of the user
DB_PASSWORD=${DB_PASSWORD}
DB_PASSWORD=$(cat /run/secrets/db)
DB_PASSWORD_FILE=/run/secrets/db
API_KEY=your-api-key-here
API_KEY=<your key>
password: "{{ vault_password }}"
token: ${{ secrets.DEPLOY_TOKEN }}
headers = {"Authorization": f"Bearer {token}"}
url = f"postgres://{user}:{password}@db"
CLIENT_SECRET = "client_secret"
FIELDS = ("password", "token", "secret")
{"password": "Please enter your password."}
{"auth": {"status": "approved"}}
{"token": "Hello", "logprob": -0.1}
secretKeyRef:¶  name: db¶  key: password
mkdir -p build && ssh -p 2222 host && mysql -u root -p shop
usage: tool --password PASSWORD
SELECT * FROM users WHERE password = ?
The tree is identified by its leaves.
def connect(user, phrase):¶    return Db(user=user, password=phrase)
entered = input()¶login(password=entered)
Client(api_key=openai_key, token=DEFAULT)
{"Cookie": "http.cookies"}
headers["authorization"] = "Basic " + encoded
{"logprob": -0.1, "token": "Hello"}
function(e){return{password:e,token:t.id}}
""")
RANDOM = "k3Vx9QmT2bLw7RzD"
CASES = [
    *((place, secret) for place in ANY_SECRET for secret in ("swordfish", "blue otter canyon")),
    *((place, secret) for place in ANY_SECRET + ONE_WORD for secret in ("Winter2031!", "w#7$Lp^x(2*Qz")),
    *((place, RANDOM) for place in ANY_SECRET + ONE_WORD + RANDOM_ONLY),
]


@pytest.mark.parametrize(("place", "secret"), CASES)
def test_the_secret_goes_and_its_setting_stays(place, secret):
    text, expected = place.replace("§", secret), place.replace("§", MASK)
    assert redact(text) == redact(expected) == expected
    assert redact(json.dumps({"output": text})) == json.dumps({"output": expected})


@pytest.mark.parametrize("text", NO_SECRET)
def test_text_that_only_resembles_a_secret_is_left_alone(text):
    assert redact(text) == text
    assert redact(json.dumps([text])) == json.dumps([text])


@pytest.mark.parametrize(
    "place", ["password='§'", "TOKEN=§", "password: §", "<secret>§</secret>", "Bearer §"]
)
def test_a_long_secret_goes_whole(place):
    assert redact(place.replace("§", RANDOM * 100)) == place.replace("§", MASK)


@pytest.mark.parametrize(
    "secret", ["swordfish", "hunter_two", "openSesame", "my_secret", "Zürich", "LETMEIN"]
)
@pytest.mark.parametrize(
    "place",
    [
        "User(password=§)",
        "Db(user=app, password=§, port=1)",
        "[Db(password=§), Db(password=§)]",
        "Login{user=ada,passwd=§}",
        "Account[apiKey=§]",
    ],
)
def test_a_plain_word_in_a_printed_object_is_masked(place, secret):
    text, expected = place.replace("§", secret), place.replace("§", MASK)
    assert (redact(text), redact(json.dumps([text]))) == (expected, json.dumps([expected]))


def test_a_long_list_of_secrets_goes_whole():
    assert redact(f"API_KEYS = {[RANDOM] * 40}\nx = 1") == f"API_KEYS = {MASK}\nx = 1"
