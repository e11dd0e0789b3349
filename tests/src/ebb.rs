fn main() -> std::process::ExitCode {
    kv_cli::main()
}
