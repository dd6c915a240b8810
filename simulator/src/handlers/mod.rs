//! The handlers of the real API's endpoints. The middleware has checked each request before it reaches one.

mod memories;
mod resources;
mod sessions;
mod skills;
mod stream;
mod work;

use axum::Router;

use crate::middleware::pipeline::RouterBuilder;
use crate::route::Route;
use crate::state::server_state::SharedState;

pub fn build_router() -> Router<SharedState> {
    RouterBuilder::default()
        .add_route(Route::Poll, work::poll_work)
        .add_route(Route::Ack, work::ack_work)
        .add_route(Route::Heartbeat, work::record_heartbeat)
        .add_route(Route::Stop, work::stop_work)
        .add_route(Route::Stats, work::get_queue_stats)
        .add_route(Route::WorkList, work::list_work)
        .add_route(Route::WorkRetrieve, work::get_work)
        .add_route(Route::WorkUpdate, work::update_work)
        .add_route(Route::Session, sessions::get_session)
        .add_route(Route::Stream, stream::stream_events)
        .add_route(Route::History, sessions::list_events)
        .add_route(Route::Send, sessions::send_events)
        .add_route(Route::SkillVersion, skills::get_skill_version)
        .add_route(Route::SkillContent, skills::download_skill)
        .add_route(Route::MemoryList, memories::list_memories)
        .add_route(Route::MemoryRetrieve, memories::get_memory)
        .add_route(Route::MemoryCreate, memories::create_memory)
        .add_route(Route::MemoryUpdate, memories::update_memory)
        .add_route(Route::MemoryDelete, memories::delete_memory)
        .add_route(Route::EnvironmentCreate, resources::create_environment)
        .add_route(Route::EnvironmentRetrieve, resources::get_environment)
        .add_route(Route::AgentCreate, resources::create_agent)
        .add_route(Route::AgentArchive, resources::archive_agent)
        .add_route(Route::SessionCreate, sessions::create_session)
        .add_route(Route::SessionArchive, sessions::archive_session)
        .add_route(Route::SessionDelete, sessions::delete_session)
        .add_route(Route::StoreCreate, resources::create_memory_store)
        .add_route(Route::StoreArchive, resources::archive_memory_store)
        .build()
}
