#include "proto/wire/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace shardattn::wire {
namespace {

// Errors left in a thread's queue would be taken for those of its next TLS operation.
template <auto kFree>
struct Free {
  void operator()(auto* object) const {
    kFree(object);
    ERR_clear_error();
  }
};

using Certificate = std::unique_ptr<X509, Free<X509_free>>;
using Key = std::unique_ptr<EVP_PKEY, Free<EVP_PKEY_free>>;
using Bio = std::unique_ptr<BIO, Free<BIO_free>>;

Bio BioOf(const std::string& text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// Otherwise OpenSSL would ask at the terminal.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Time ToTime(const ASN1_TIME* time) {
  std::tm parts{};
  ASN1_TIME_to_tm(time, &parts);
  return absl::FromTM(parts, absl::UTCTimeZone());
}

std::string Text(absl::Time time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", time, absl::UTCTimeZone());
}

StatusOr<std::vector<Certificate>> ReadCertificates(const SecretFile& file) {
  ASSIGN_OR_RETURN(const std::string text, file.Read());
  const std::vector<absl::string_view> around = absl::StrSplit(text, "-----BEGIN CERTIFICATE-----");
  if (around.size() == 1) return file.Wrong("has no certificate in PEM form (-----BEGIN CERTIFICATE-----)");
  const Bio reader = BioOf(text);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr))
    certificates.emplace_back(next);
  if (certificates.size() < around.size() - 1) {
    return file.Wrong("has a certificate that is damaged or does not start its line: only ",
                      certificates.size(), " of ", around.size() - 1, " can be read");
  }
  return certificates;
}

StatusOr<Key> ReadKey(const SecretFile& file) {
  ASSIGN_OR_RETURN(const std::string text, file.Read());
  Key key(PEM_read_bio_PrivateKey(BioOf(text).get(), nullptr, NoPassword, nullptr));
  if (key != nullptr) return key;
  return file.Wrong(absl::StrContains(text, "ENCRYPTED") ? "is encrypted; `openssl pkey` removes the password"
                                                         : "has no private key in PEM form");
}

// Returns when it expires.
StatusOr<absl::Time> CheckDates(const SecretFile& file, const Certificate& certificate) {
  const absl::Time from = ToTime(X509_get0_notBefore(certificate.get()));
  const absl::Time until = ToTime(X509_get0_notAfter(certificate.get()));
  if (absl::Now() < from) return file.Wrong("has a certificate that is not valid until ", Text(from));
  if (absl::Now() > until) return file.Wrong("has a certificate that expired at ", Text(until));
  return until;
}

}  // namespace

StatusOr<absl::Time> CheckIdentity(const SecretFile& chain, const SecretFile& key) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> certificates, ReadCertificates(chain));
  ASSIGN_OR_RETURN(const Key private_key, ReadKey(key));
  if (X509_check_private_key(certificates[0].get(), private_key.get()) != 1)
    return key.Wrong("is not the key of the first certificate in ", chain.option, " \"", chain.path, "\"");
  const std::unique_ptr<SSL_CTX, Free<SSL_CTX_free>> context(SSL_CTX_new(TLS_method()));
  if (SSL_CTX_use_certificate(context.get(), certificates[0].get()) != 1)
    return chain.Wrong("is refused by OpenSSL: ",
                       absl::NullSafeStringView(ERR_reason_error_string(ERR_peek_last_error())));
  absl::Time first = absl::InfiniteFuture();
  for (const Certificate& certificate : certificates) {
    ASSIGN_OR_RETURN(const absl::Time until, CheckDates(chain, certificate));
    first = std::min(first, until);
  }
  return first;
}

StatusOr<absl::Time> CheckAuthorities(const SecretFile& authorities) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> certificates, ReadCertificates(authorities));
  StatusOr<absl::Time> last =
      authorities.Wrong("has no certificate of an authority, and none that is self-signed");
  for (const Certificate& certificate : certificates) {
    if ((X509_get_extension_flags(certificate.get()) & (EXFLAG_CA | EXFLAG_SS)) == 0) continue;
    const StatusOr<absl::Time> until = CheckDates(authorities, certificate);
    if (!last.ok() || (until.ok() && *until > *last)) last = until;
  }
  return last;
}

}  // namespace shardattn::wire
