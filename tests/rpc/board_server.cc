// TVM's RPC server loop on loopback, for a machine with TVM's runtime libraries and no Python.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/wait.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

#include <cstdio>
#include <string>

using tvm::ffi::Function;

// Accepts any key: the client's magic number goes back to it, then an empty key.
static void Greet(int client) {
  int header[2] = {};
  recv(client, header, sizeof header, MSG_WAITALL);
  std::string key(header[1], ' ');
  recv(client, key.data(), key.size(), MSG_WAITALL);
  header[1] = 0;
  send(client, header, sizeof header, 0);
}

int main() {
  auto path = [](std::string name) { return "./" + name; };
  auto load = [=](std::string name) { return tvm::ffi::Module::LoadFromFile(path(name)); };
  Function::SetGlobal("tvm.rpc.server.workpath", Function::FromTyped(path));
  Function::SetGlobal("tvm.rpc.server.load_module", Function::FromTyped(load));

  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), size) || listen(listener, 8)) return 1;
  getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size);
  std::printf("{\"port\": %d}\n", ntohs(address.sin_port));
  std::fflush(stdout);
  while (true) {
    int client = accept(listener, nullptr, nullptr);
    setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (fork() == 0) {
      Greet(client);
      try {
        Function::GetGlobalRequired("rpc.ServerLoop")(client);
      } catch (const std::exception&) {  // the client left
      }
      _exit(0);
    }
    close(client);
    wait(nullptr);
  }
}
